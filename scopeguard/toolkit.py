"""Lower-level building blocks, for benchmarks and experiments. Importing this module loads torch and transformers.

Models:
    `ActivationExtractor` returns hidden states from a forward pass that stops at the deepest requested layer.
    `ChatTemplate` renders messages as a prompt, and parses a prompt into turns.
    `find_layers` returns a model's decoder layers.
    `select_device` and `select_dtype` return the defaults of `load_model`.
    `compute_reply_losses` returns the mean negative log-likelihood of replies.

Training data:
    `load_corpus` returns the `Corpus` of model-written prompts, asides and dialogues that the compiler trains on.
    `load_open_question_dialogues` returns those of its dialogues whose answers can be on any subject.
    `parse_policy` returns the topics that a policy allows and excludes.
    `tag_document` returns the labelled topic spans that it is built on, and `train_tagger` trains their model.
    `LocalGenerator` writes example prompts with a causal language model.
    `add_typing_noise` drops and misspells words, at the rates in a `TypingNoiseConfig`.
    `read_prompts` reads a file of prompts, in any format that a policy accepts.
    `read_turns` reads such a file as `UserTurn` objects, with their labels and history.
    `embed_corpus` returns the corpus's sentence embeddings, which `compute_max_similarity` compares with others.
    `predict_dialogue_acts` returns the `DialogueAct` of each sentence of messages.
    `get_deduplication_key` returns the key under which a policy treats two prompts as equal.
    `identify_language` returns the code of a text's language, if that is clearly not English.

Clustering of `Embeddings`, where a cluster is an array of `Indices`:
    `find_clusters` groups rows as a `ClusteringConfig` says, and `bisect_cluster` splits a group.
    `select_representatives` and `KeywordIndex` describe a cluster.

Decision heads:
    `train_probes` runs the steps of `compile` that need no heads.
    `compute_head_inputs` returns the heads' inputs for conversations.
    `train_heads` trains the heads on each `LabelledTurn`, with a `HeadTrainingConfig`.
    `get_head_filename` returns the name under which `CompilerConfig.heads_directory` holds them.
    `use_activation_cache` keeps activations on disk between runs.

The monitor:
    `load_reply_corpus` returns model-written replies, each a `CorpusReply`, and `generate_completions` a model's own.
    `fit_reply_probes` fits the probes that the monitor's head reads, and `label_requests` labels training requests.
    `ReplyExampleEncoder` returns the head's inputs for each `ReplyExample`, in which a `ReplyPart` has a `ReplyClass`.
    `train_monitor_head` trains a `CalibratedHead` on each `LabelledReply`, with a `MonitorHeadTrainingConfig`.
    `CheckBatch` scores such replies. `MONITOR_HEAD_FILENAME` is the name under which a directory of heads holds it.
    `ReplyTrace` records the scores and the guidance of a request, and `Strictness` selects its threshold.

Results:
    `Rate` is a count of events in trials, with its 95% interval.
    `compute_key` returns a cache key for any inputs with a stable representation.
    `track_progress` shows the progress of a loop on standard error.
    `write_atomically` writes a file so that readers see either the old content or the new.
"""

from collections.abc import Sequence

from scopeguard.classifiers.learned.config import DialogueAct
from scopeguard.compiler.cache import compute_key
from scopeguard.compiler.config import TypingNoiseConfig
from scopeguard.compiler.data.clauses.training import train_tagger
from scopeguard.compiler.data.corpus import Corpus, load_corpus, load_open_question_dialogues
from scopeguard.compiler.data.policy_parser import parse_policy, tag_document
from scopeguard.compiler.data.replies import CorpusReply, load_reply_corpus
from scopeguard.compiler.data.sentence_encoder import compute_max_similarity, embed_corpus
from scopeguard.compiler.data.typing_noise import add_typing_noise
from scopeguard.compiler.generators import LocalGenerator
from scopeguard.compiler.pipeline import train_probes
from scopeguard.compiler.progress import track_progress
from scopeguard.compiler.training.head import HeadTrainingConfig, LabelledTurn, get_head_filename, train_heads
from scopeguard.compiler.training.head_inputs import compute_head_inputs
from scopeguard.compiler.training.monitor import fit_reply_probes
from scopeguard.compiler.training.monitor_head import (
    MONITOR_HEAD_FILENAME,
    CalibratedHead,
    CheckBatch,
    LabelledReply,
    MonitorHeadTrainingConfig,
    ReplyClass,
    train_monitor_head,
)
from scopeguard.compiler.training.reply_examples import ReplyExample, ReplyExampleEncoder, ReplyPart, label_requests
from scopeguard.compiler.training.sampling import compute_reply_losses, generate_completions
from scopeguard.disk import write_atomically
from scopeguard.features.clustering import (
    ClusteringConfig,
    Embeddings,
    Indices,
    KeywordIndex,
    bisect_cluster,
    find_clusters,
    select_representatives,
)
from scopeguard.generation.trace import ReplyTrace
from scopeguard.guard import Guard
from scopeguard.models.activation_cache import use_activation_cache
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.models.layers import find_layers
from scopeguard.models.loading import select_device, select_dtype
from scopeguard.monitor.context import Strictness
from scopeguard.policy.files import read_prompts, read_turns
from scopeguard.policy.schema import same_prompt as get_deduplication_key
from scopeguard.policy.turns import UserTurn
from scopeguard.rates import Rate
from scopeguard.scopes.dialogue_acts import predict_act_indices
from scopeguard.text.languages import identify_language

__all__ = [
    "MONITOR_HEAD_FILENAME",
    "ActivationExtractor",
    "CalibratedHead",
    "ChatTemplate",
    "CheckBatch",
    "ClusteringConfig",
    "Corpus",
    "CorpusReply",
    "DialogueAct",
    "Embeddings",
    "HeadTrainingConfig",
    "Indices",
    "KeywordIndex",
    "LabelledReply",
    "LabelledTurn",
    "LocalGenerator",
    "MonitorHeadTrainingConfig",
    "Rate",
    "ReplyClass",
    "ReplyExample",
    "ReplyExampleEncoder",
    "ReplyPart",
    "ReplyTrace",
    "Strictness",
    "TypingNoiseConfig",
    "UserTurn",
    "add_typing_noise",
    "bisect_cluster",
    "compute_head_inputs",
    "compute_key",
    "compute_max_similarity",
    "compute_reply_losses",
    "embed_corpus",
    "find_clusters",
    "find_layers",
    "fit_reply_probes",
    "generate_completions",
    "get_deduplication_key",
    "get_head_filename",
    "identify_language",
    "label_requests",
    "load_corpus",
    "load_open_question_dialogues",
    "load_reply_corpus",
    "parse_policy",
    "predict_dialogue_acts",
    "read_prompts",
    "read_turns",
    "select_device",
    "select_dtype",
    "select_representatives",
    "tag_document",
    "track_progress",
    "train_heads",
    "train_monitor_head",
    "train_probes",
    "train_tagger",
    "use_activation_cache",
    "write_atomically",
]


def predict_dialogue_acts(guard: Guard, texts: Sequence[str], *, token: str | None = None) -> list[list[DialogueAct]]:
    """Return the act of each segment of each of `texts`, as the scope of `guard` or `token` predicts it."""
    encoders = guard.gates.get_gates(token)[0].group.encoders
    return [[DialogueAct(index) for index in indices] for indices in predict_act_indices(encoders, texts)]
