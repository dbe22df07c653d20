"""The harness behind `scopeguard bench`."""
