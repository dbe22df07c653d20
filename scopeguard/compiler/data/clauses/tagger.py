"""The network that gives each word of a block a probability for each tag."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from scopeguard.disk import write_atomically

WEIGHTS_PATH = Path(__file__).parent / "tagger.safetensors"


class Tag(IntEnum):
    CONDUCT = 0  # also every other word that is not part of a topic
    ALLOWED = 1
    EXCLUDED = 2
    FACT = 3  # the subject of a product fact or business rule


class Role(IntEnum):
    CONTEXT = 0
    HEADING = 1
    BODY = 2


@dataclass(frozen=True)
class TaggerConfig:
    """The architecture. The shipped weights are valid only for the defaults."""

    encoder_name: str = "sentence-transformers/all-mpnet-base-v2"
    encoder_layers: tuple[int, ...] = (4, 8)
    state_size: int = 1536  # of the concatenated layers
    projection_size: int = 128
    hidden_size: int = 64  # for each direction
    num_layers: int = 2
    member_count: int = 2  # networks whose probabilities are averaged
    dropout: float = 0.25


class TaggerNetwork(nn.Module):
    """A bidirectional LSTM over the word states of a block's context and of the block."""

    def __init__(self, config: TaggerConfig) -> None:
        super().__init__()
        self.projection = nn.Linear(config.state_size, config.projection_size)
        self.role_embedding = nn.Embedding(len(Role), config.projection_size)
        self.norm = nn.LayerNorm(config.projection_size)
        self.dropout = nn.Dropout(config.dropout)
        self.lstm = nn.LSTM(
            config.projection_size, config.hidden_size, config.num_layers, batch_first=True, bidirectional=True
        )
        self.output = nn.Linear(2 * config.hidden_size, len(Tag))
        nn.init.normal_(self.role_embedding.weight, std=0.3)

    def forward(self, states: Tensor, roles: Tensor) -> Tensor:
        """Map `states` of shape `[batch_size, length, state_size]` to logits `[batch_size, length, tag_count]`."""
        inputs = self.dropout(self.norm(self.projection(states))) + self.role_embedding(roles)
        logits: Tensor = self.output(self.dropout(self.lstm(inputs)[0]))
        return logits


class Tagger(nn.Module):
    """An ensemble of networks. Their disagreement shows as uncertainty."""

    def __init__(self, config: TaggerConfig) -> None:
        super().__init__()
        self.config = config
        self.members = nn.ModuleList(TaggerNetwork(config) for _ in range(config.member_count))

    @torch.no_grad()
    def predict_tags(self, context: Sequence[Tensor], sentences: Sequence[Tensor], role: Role) -> list[Tensor]:
        """Return probabilities of shape `[word_count, tag_count]` for the states of each of `sentences`."""
        states, roles = concatenate_states(context, sentences, role)
        logits = torch.cat([member(states[None].float(), roles[None]) for member in self.members])
        probabilities = logits.softmax(2).mean(0)[roles != Role.CONTEXT]
        return [rows[1:] for rows in probabilities.split([len(sentence) for sentence in sentences])]

    def save_weights(self, path: Path) -> None:
        write_atomically(path, save({name: tensor.half() for name, tensor in self.state_dict().items()}))


def concatenate_states(context: Sequence[Tensor], sentences: Sequence[Tensor], role: Role) -> tuple[Tensor, Tensor]:
    """Return the states of `context` and `sentences` as one sequence, and the role of each row."""
    roles = [Role.CONTEXT] * sum(map(len, context)) + [role] * sum(map(len, sentences))
    return torch.cat([*context, *sentences]), torch.tensor(roles)


@cache
def load_tagger(path: Path = WEIGHTS_PATH) -> Tagger:
    """Return the tagger with the weights at `path`."""
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's random state
        tagger = Tagger(TaggerConfig())
    tagger.load_state_dict(load_file(path))
    return tagger.eval()
