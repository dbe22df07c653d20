"""The steps that add a policy's other languages to the scope that was compiled from its English part."""

from collections.abc import Iterable

import torch
from torch import Tensor

from scopeguard.artifact import languages as names
from scopeguard.artifact.manifest import LanguageConfig, Manifest
from scopeguard.artifact.scope import Scope
from scopeguard.compiler.cache import compute_key
from scopeguard.compiler.config import CompilerConfig
from scopeguard.compiler.languages.corpus import embed_texts
from scopeguard.compiler.languages.report import create_notes, find_native_disagreements, measure_languages
from scopeguard.compiler.languages.scope_probe import fit_scope_probe
from scopeguard.compiler.languages.shared import fit_shared_components
from scopeguard.compiler.languages.split import PolicySplit
from scopeguard.compiler.training.calibration import describe_disagreements
from scopeguard.features.projection import REFERENCE_TEXTS
from scopeguard.models.activations import ActivationExtractor
from scopeguard.scopes.encoders import create_feature_cache
from scopeguard.scopes.loader import ScopeLoader


def add_languages(scope: Scope, split: PolicySplit, extractor: ActivationExtractor, config: CompilerConfig) -> Scope:
    """Return `scope`, which was compiled from `split.english_policy`, as the scope of `split.policy`."""
    manifest = scope.manifest
    ignored_count = len(split.policy.traffic) - len(split.english_policy.traffic)
    if ignored_count:
        note = f"{ignored_count} of the messages in `traffic` are not English, and were not used."
        manifest = _append_notes(manifest, [note])
    if split.router is None:
        return Scope.build(manifest, scope.tensors()) if ignored_count else scope

    settings = config.languages
    shared = fit_shared_components(settings.shared, config.kernel_ridge)
    probe = fit_scope_probe(split, manifest.expansion, shared, settings, config.kernel_ridge)
    tensors = scope.tensors() | shared.tensors | probe.fit.probe.to_tensors(names.SCOPE_PROBE)
    tensors |= {
        names.EXAMPLES: probe.examples.half(),
        names.REFERENCE: embed_texts(REFERENCE_TEXTS, settings.shared.sentence_encoder),
        names.NATIVE_WORDS: _encode_words(split.router.native_words),
        names.ENGLISH_WORDS: _encode_words(split.router.english_words),
    }
    languages = LanguageConfig(
        codes=split.router.languages,
        allow_indices=(),
        deny_indices=(),
        sentence_encoder=settings.shared.sentence_encoder,
        probe_sharpness=settings.shared.probe_sharpness,
        threshold=probe.threshold,
    )
    # Until the manifest lists the native examples, the classifier has to judge them like any other text.
    held_out_scope = Scope.build(manifest.model_copy(update={"languages": languages}), tensors)
    loaded_scope = ScopeLoader(extractor, create_feature_cache()).load_scope(held_out_scope)
    reports = measure_languages(loaded_scope, languages.codes, probe, shared, settings)
    disagreements = find_native_disagreements(loaded_scope, split)
    report_fields = {"languages": reports, "disagreements": manifest.report.disagreements + disagreements}
    notes = create_notes(reports, settings)
    notes += describe_disagreements(disagreements, config.calibration, is_english=False)

    examples = {"allow": split.policy.allow, "deny": split.policy.deny}
    indices = {"allow_indices": tuple(split.allow_languages), "deny_indices": tuple(split.deny_languages)}
    fields = {
        "inputs_digest": compute_key(manifest.inputs_digest, examples, shared.key),
        "policy": manifest.policy.model_copy(update=examples),
        "languages": languages.model_copy(update=indices),
        "report": manifest.report.model_copy(update=report_fields),
    }
    return Scope.build(_append_notes(manifest.model_copy(update=fields), notes), tensors)


def _append_notes(manifest: Manifest, notes: list[str]) -> Manifest:
    report = manifest.report.model_copy(update={"notes": (*manifest.report.notes, *notes)})
    return manifest.model_copy(update={"report": report})


def _encode_words(words: Iterable[str]) -> Tensor:
    return torch.tensor(list(" ".join(sorted(words)).encode()), dtype=torch.uint8)
