"""Normalization and segmentation of text."""
