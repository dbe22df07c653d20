"""What all multilingual scopes share. The encoder is cross-lingual, so most of the training text is English."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scopeguard.artifact import languages as names
from scopeguard.classifiers.multilingual.inputs import TextFeatures, center_embeddings
from scopeguard.compiler.cache import Tensors, compute_key, load_or_compute
from scopeguard.compiler.config import KernelRidgeConfig
from scopeguard.compiler.languages.act_probe import fit_act_probe, select_support_rows
from scopeguard.compiler.languages.config import SharedLanguageConfig
from scopeguard.compiler.languages.corpus import CorpusRow, embed_texts, load_rows
from scopeguard.compiler.languages.dialogues import Business, load_businesses
from scopeguard.compiler.languages.heads import FeatureTable, HeadTrainer
from scopeguard.compiler.languages.priority_probe import fit_priority_probe, label_priority_texts
from scopeguard.compiler.quantization import dequantize_embeddings, quantize_embeddings
from scopeguard.features.probe import KernelProbe


@dataclass(frozen=True)
class SharedComponents:
    """The fold of each of `rows` is its index modulo the number of folds."""

    key: str  # a digest of everything that the components depend on
    rows: tuple[CorpusRow, ...]
    embeddings: Tensor  # for each of `rows`
    tensors: Tensors  # the act and priority probes, the heads and the center, as an artifact stores them
    act_fold_weights: Tensor  # [fold_count, support_count, len(Act)]


def fit_shared_components(config: SharedLanguageConfig, ridge: KernelRidgeConfig) -> SharedComponents:
    """Return the components for `config` and `ridge` from the cache, or else fit them, which takes minutes."""
    rows = load_rows(config.prompt_stride)
    businesses = load_businesses(config.dialogue_count)
    labels = label_priority_texts(rows, config.priority_negative_stride)
    key = compute_key(config, ridge, rows, businesses, labels)
    entry = load_or_compute("multilingual", key, lambda: _fit_components(rows, businesses, labels, config, ridge))
    embeddings = dequantize_embeddings(entry.pop("embeddings"))
    act_fold_weights = entry.pop("act_fold_weights").float()
    for name in (names.ACT_PROBE, names.PRIORITY_PROBE):
        entry[f"{name}.support"] = embeddings[entry.pop(f"{name}.indices")].half()
    return SharedComponents(key, rows, embeddings[: len(rows)], entry, act_fold_weights)


def _fit_components(
    rows: tuple[CorpusRow, ...],
    businesses: list[Business],
    priority_labels: dict[str, str],
    config: SharedLanguageConfig,
    ridge: KernelRidgeConfig,
) -> Tensors:
    support_rows = select_support_rows(rows, businesses, ridge.fold_count, config)
    folds = {row.text: index % ridge.fold_count for index, row in enumerate(rows)}
    for business_index, business in enumerate(businesses):
        for text in business.list_texts():
            folds.setdefault(text, business_index % ridge.fold_count)
    # The cache entry holds the embeddings of `rows` and the support rows, which come first.
    row_texts = [row.text for row in rows] + [row.text for row in support_rows]
    stored_texts = list(dict.fromkeys([*row_texts, *priority_labels]))
    texts = list(dict.fromkeys([*stored_texts, *folds]))
    indices = {text: index for index, text in enumerate(texts)}
    quantized_embeddings = quantize_embeddings(embed_texts(texts, config.sentence_encoder))
    embeddings = dequantize_embeddings(quantized_embeddings)

    support_rows = [row._replace(fold=folds[row.text]) for row in support_rows]
    support_indices = torch.tensor([indices[row.text] for row in support_rows])
    support = embeddings[support_indices]
    weights, fold_weights = fit_act_probe(support, support_rows, ridge, config.probe_sharpness)
    fold_probe = KernelProbe(support, fold_weights.transpose(0, 1).flatten(1), config.probe_sharpness)
    fold_scores = fold_probe.compute_scores(embeddings).view(len(texts), ridge.fold_count, -1)
    act_scores = fold_scores[torch.arange(len(texts)), [folds.get(text, 0) for text in texts]]

    center = embeddings[[index for index, row in enumerate(rows) if row.has_topic]].mean(0)
    table = FeatureTable(TextFeatures(texts, center_embeddings(embeddings, center), act_scores), indices)
    heads = HeadTrainer(table, rows, businesses, config).fit_heads()
    priority_indices = torch.tensor([indices[text] for text in priority_labels])
    priority_weights = fit_priority_probe(
        embeddings[priority_indices], list(priority_labels.values()), ridge, config.probe_sharpness
    )
    return {
        "embeddings": quantized_embeddings[: len(stored_texts)],
        f"{names.PRIORITY_PROBE}.indices": priority_indices,
        f"{names.PRIORITY_PROBE}.weights": priority_weights,
        f"{names.ACT_PROBE}.indices": support_indices,
        "act_fold_weights": fold_weights,
        f"{names.ACT_PROBE}.weights": weights,
        names.CENTER: center,
        **{names.HEAD_PREFIX + kind: head for kind, head in heads.items()},
    }
