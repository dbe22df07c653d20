"""Training of the tagger on the examples in `text/`."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.rnn import pad_sequence

from scopeguard.compiler.data.clauses.encoder import Words, load_word_encoder
from scopeguard.compiler.data.clauses.examples import Example, Passage, SamplingConfig, load_passages, sample_example
from scopeguard.compiler.data.clauses.tagger import Tagger, TaggerConfig, TaggerNetwork, concatenate_states
from scopeguard.compiler.progress import track_progress

IGNORED_TARGET = -100


@dataclass(frozen=True)
class TaggerTrainingConfig:
    sampling: SamplingConfig = SamplingConfig()  # noqa: RUF009
    step_count: int = 1800  # for each network of the ensemble
    batch_size: int = 32  # blocks
    learning_rate: float = 3e-3  # the peak of a one-cycle schedule
    weight_decay: float = 0.1
    max_gradient_norm: float = 1.0
    word_dropout: float = 0.08  # the probability that a word's state is replaced by zeros
    label_smoothing: float = 0.02
    seed: int = 0


def train_tagger(output_path: Path, config: TaggerTrainingConfig = TaggerTrainingConfig()) -> None:
    """Train a tagger, and write its weights to `output_path`."""
    tagger_config = TaggerConfig()
    passages = load_passages(config.sampling)
    sentences = [sentence.words for section in passages.values() for passage in section for sentence in passage]
    states = load_word_encoder(tagger_config.encoder_name, tagger_config.encoder_layers).encode_sentences(sentences)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        rng = random.Random(config.seed)
        tagger = Tagger(tagger_config)
        for network in tagger.members:
            assert isinstance(network, TaggerNetwork)
            _train_network(network, _sample_batches(passages, rng, config), states, config)
    tagger.save_weights(output_path)


def _sample_batches(
    passages: dict[str, list[Passage]], rng: random.Random, config: TaggerTrainingConfig
) -> list[list[Example]]:
    """Return batches whose examples have nearly the same length, so that the LSTM reads almost no padding."""
    examples = [sample_example(passages, rng, config.sampling) for _ in range(config.step_count * config.batch_size)]
    examples.sort(key=lambda example: sum(1 + len(words) for words in example.context + example.sentences))
    batches = [examples[start : start + config.batch_size] for start in range(0, len(examples), config.batch_size)]
    rng.shuffle(batches)
    return batches


def _train_network(
    network: TaggerNetwork, batches: list[list[Example]], states: dict[Words, Tensor], config: TaggerTrainingConfig
) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=config.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, config.learning_rate, total_steps=len(batches))
    for batch in track_progress(batches, len(batches), "Training the tagger"):
        inputs, roles, targets = _collate_examples(batch, states)
        inputs *= torch.rand(*roles.shape, 1) >= config.word_dropout
        logits = network(inputs, roles).flatten(0, 1)
        loss = cross_entropy(
            logits, targets.flatten(), ignore_index=IGNORED_TARGET, label_smoothing=config.label_smoothing
        )
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(network.parameters(), config.max_gradient_norm)
        optimizer.step()
        schedule.step()


def _collate_examples(batch: list[Example], states: dict[Words, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the padded states, roles and targets of `batch`. The context and the start tokens have no target."""
    inputs = []
    roles = []
    targets = []
    for example in batch:
        context_states = [states[words] for words in example.context]
        sentence_states = [states[words] for words in example.sentences]
        example_states, example_roles = concatenate_states(context_states, sentence_states, example.role)
        context_targets = [IGNORED_TARGET] * sum(map(len, context_states))
        sentence_targets = [target for tags in example.tags for target in (IGNORED_TARGET, *tags)]
        inputs.append(example_states)
        roles.append(example_roles)
        targets.append(torch.tensor(context_targets + sentence_targets))
    return (
        pad_sequence(inputs, batch_first=True).float(),
        pad_sequence(roles, batch_first=True),
        pad_sequence(targets, batch_first=True, padding_value=IGNORED_TARGET),
    )
