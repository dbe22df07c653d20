"""The compiler's steps, in order."""

from dataclasses import replace
from typing import Any

import torch

from scopeguard.artifact import formats
from scopeguard.artifact.manifest import ConversationConfig, Expansion, Manifest, ModelRecord, Report, Thresholds
from scopeguard.artifact.scope import Scope
from scopeguard.classifiers.learned.config import create_classifier_record
from scopeguard.compiler.cache import compute_key
from scopeguard.compiler.config import CompilerConfig
from scopeguard.compiler.data.corpus import load_corpus
from scopeguard.compiler.data.policy_parser import parse_policy
from scopeguard.compiler.data.replies import load_reply_corpus
from scopeguard.compiler.data.sentence_encoder import embed_corpus
from scopeguard.compiler.data.training_set import TrainingSet, build_training_set
from scopeguard.compiler.generators import Generator, LocalGenerator
from scopeguard.compiler.languages.pipeline import add_languages
from scopeguard.compiler.languages.split import split_policy
from scopeguard.compiler.training.calibration import calibrate_scope
from scopeguard.compiler.training.head import SHIPPED_HEADS_DIRECTORY, HeadBundle, get_head_filename
from scopeguard.compiler.training.model_components import ModelComponents, fit_model_components
from scopeguard.compiler.training.monitor import fit_reply_probes
from scopeguard.compiler.training.monitor_head import SHIPPED_MONITOR_HEAD_PATH, CalibratedHead
from scopeguard.compiler.training.scope_probes import ScopeProbes, fit_scope_probes, should_keep_layout
from scopeguard.compiler.training.steering import fit_steering
from scopeguard.errors import PolicyError
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.fingerprint import compute_fingerprint, compute_tokenizer_digest
from scopeguard.policy.schema import Policy
from scopeguard.rates import Rate


def compile(
    policy: Policy,
    model: Any,
    tokenizer: Any,
    *,
    generator: Generator | bool = True,
    gate_only: bool = False,
    layers: str | None = None,
    config: CompilerConfig = CompilerConfig(),  # noqa: B008
) -> Scope:
    """Compile a policy for a model. The first call for a model also fits its projection and context probe.

    Args:
        policy: The policy to compile.
        model: A transformers causal LM. Its weights do not change.
        tokenizer: The model's tokenizer.
        generator: Writes examples for the topics that the policy names. True is `model` itself, which is asked only
            if the policy has few examples, and False is none.
        gate_only: Skips guidance, for a scope that only checks requests and replies.
        layers: The path of the decoder layers, for a model in which they cannot be found.
        config: The hyperparameters of training.
    """
    if not isinstance(policy, Policy):
        raise PolicyError("compile takes a Policy. Policy.from_file(path) reads one.")
    split = split_policy(policy, config.languages)
    extractor = ActivationExtractor(model, tokenizer, layers)
    if not isinstance(generator, bool):
        config = replace(config, expansion=replace(config.expansion, always_generates=True))
    if generator is True:
        generator = LocalGenerator(model, tokenizer, layers, config=config.generator)
    with torch.inference_mode(False), torch.no_grad():  # steering needs gradients, even in a caller's inference mode
        scope = _train_scope(split.english_policy, extractor, generator or None, config, gate_only=gate_only)
        return add_languages(scope, split, extractor, config)


def train_probes(
    policy: Policy, extractor: ActivationExtractor, generator: Generator | None, config: CompilerConfig
) -> tuple[TrainingSet, ModelComponents, ScopeProbes]:
    """Run the steps of `compile` that come before the decision heads are needed."""
    embedded_corpus = embed_corpus(load_corpus(config.corpus_fraction), config.sentence_encoder)
    training_set = build_training_set(policy, embedded_corpus, generator, config)
    keeps_layout = should_keep_layout(policy, config.scope_probes)
    components = fit_model_components(extractor, embedded_corpus, config, keeps_layout=keeps_layout)
    return training_set, components, fit_scope_probes(training_set, components, config)


def _train_scope(
    policy: Policy,
    extractor: ActivationExtractor,
    generator: Generator | None,
    config: CompilerConfig,
    *,
    gate_only: bool,
) -> Scope:
    heads_filename = get_head_filename(uses_sentence_encoder=config.inference_encoder is not None)
    heads_path = (config.heads_directory or SHIPPED_HEADS_DIRECTORY) / heads_filename
    heads = HeadBundle.load(heads_path)
    monitor_path = config.monitor.head_path or SHIPPED_MONITOR_HEAD_PATH
    monitor = CalibratedHead.load(monitor_path)
    training_set, components, probes = train_probes(policy, extractor, generator, config)
    monitor_tensors = fit_reply_probes(components, probes, config) | monitor.head.to_tensors()
    steering = None if gate_only else fit_steering(components.encoders, training_set, monitor_tensors, config)

    model_record = _describe_model(extractor)
    generator_name = generator.name if generator else None
    inputs = (config, heads_path.read_bytes(), training_set.corpus.digest, model_record, generator_name, gate_only)
    readings = parse_policy(policy).readings
    manifest = Manifest(
        inputs_digest=compute_key(
            policy.model_dump(), readings, monitor_path.read_bytes(), load_reply_corpus(), *inputs
        ),
        policy=policy.model_copy(update={"background": (), "traffic": ()}),
        readings=readings,
        background_digest=compute_key(policy.background) if policy.background else None,
        traffic_digest=compute_key(policy.traffic) if policy.traffic else None,
        model=model_record,
        projection=components.encoders.config,
        classifier=create_classifier_record(probes.config),
        conversation=ConversationConfig(drops_unanswered_refusals=True),
        monitor=config.monitor.scoring,
        thresholds=Thresholds(gate=0, reply=monitor.threshold),
        guidance=steering.guidance if steering else None,
        report=Report(
            false_refusals=Rate(0, 0),
            leaks=Rate(0, 0),
            denied_leaks=Rate(0, 0),
            traffic_clusters=training_set.traffic.clusters,
            notes=training_set.traffic.notes,
        ),
        expansion=Expansion(
            allow=tuple(training_set.allowed.texts), deny=tuple(training_set.excluded.texts), generator=generator_name
        ),
    )
    manifest = calibrate_scope(manifest, components.encoders, probes, heads, config.calibration)
    tensors = probes.tensors | heads.to_tensors() | monitor_tensors
    if steering:
        tensors[formats.STEERING_VECTORS] = steering.vectors
    return Scope.build(manifest, tensors)


def _describe_model(extractor: ActivationExtractor) -> ModelRecord:
    return ModelRecord(
        name=extractor.base_model.name_or_path,
        fingerprint=compute_fingerprint(extractor),
        tokenizer_digest=compute_tokenizer_digest(extractor),
        num_layers=len(extractor.layers),
        hidden_size=extractor.hidden_size,
    )
