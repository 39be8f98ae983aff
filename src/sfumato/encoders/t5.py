"""The frozen T5 encoder (Raffel et al. 2020), without transformers, which takes seconds to import."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sfumato.config import Config
from sfumato.device import Runtime
from sfumato.errors import MissingFileError, SfumatoError
from sfumato.extras import require_extra
from sfumato.hub import download_file, load_transformers_model
from sfumato.media.text import strip_accents

BATCH_SIZE = 64
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gated-gelu": functools.partial(F.gelu, approximate="tanh"),
    "gated-silu": F.silu,
}


class TextConfig(Config, frozen=True):
    encoder: str = "google-t5/t5-small"  # the hub id or directory of any T5
    tokens: Annotated[int, msgspec.Meta(ge=2, le=512)] = 256  # the length limit, including the end token
    fold: bool = False  # apply case folding and strip accents


class T5Config(msgspec.Struct):
    """The fields of a transformers config.json that the encoder needs."""

    model_type: str = ""
    d_model: int = 512
    num_layers: int = 6
    feed_forward_proj: str = "relu"
    layer_norm_epsilon: float = 1e-6
    relative_attention_max_distance: int = 128


def read_t5_config(config: TextConfig) -> T5Config:
    t5 = msgspec.json.decode(_locate_file(config, "config.json").read_bytes(), type=T5Config)
    if t5.model_type not in ("t5", "mt5") or t5.feed_forward_proj not in ACTIVATIONS:
        raise SfumatoError(f"{config.encoder} is not a T5 model with feed_forward_proj in {list(ACTIVATIONS)}")
    return t5


def get_text_width(config: TextConfig) -> int:
    return read_t5_config(config).d_model


class TextEncoder:
    """Loads the tokenizer and the weights on first use.

    A model without tokenizer.json or a single model.safetensors, such as T5 v1.1, is read through transformers.
    """

    def __init__(self, config: TextConfig, runtime: Runtime) -> None:
        self.config, self.runtime = config, runtime

    def tokenize(self, texts: Sequence[str], truncate: bool = False) -> list[list[int]]:
        """Return token ids. `truncate` shortens them to `config.tokens`, and keeps the end token."""
        normalized = [" ".join((_fold_text(text) if self.config.fold else text).split()) for text in texts]
        limit = self.config.tokens - 1 if truncate else None
        return [each.ids[:-1][:limit] + each.ids[-1:] for each in map(self.tokenizer.encode, normalized)]

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> list[Tensor]:
        """Return features [tokens, width] on the CPU for each truncated text."""
        tokens = list(map(torch.tensor, self.tokenize(texts, truncate=True)))
        order, features = sorted(range(len(texts)), key=lambda index: len(tokens[index])), dict[int, Tensor]()
        for start in range(0, len(order), BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            token_ids = pad_sequence([tokens[index] for index in batch], True, -1).to(self.runtime.device)
            states = run_t5_encoder(read_t5_config(self.config), self._weights, token_ids).cpu()
            features |= {index: state[: len(tokens[index])] for index, state in zip(batch, states, strict=True)}
        return [features[index] for index in range(len(texts))]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_file(str(_locate_file(self.config, "tokenizer.json")))
        except MissingFileError:
            directory = _locate_file(self.config, "spiece.model").parent
            require_extra("transformers", "a T5 without tokenizer.json")
            from transformers import T5Tokenizer

            tokenizer = T5Tokenizer.from_pretrained(directory).backend_tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _weights(self) -> dict[str, Tensor]:
        try:
            with safe_open(path := _locate_file(self.config, "model.safetensors", "the T5 text encoder"), "pt") as file:
                weights = {key: file.get_tensor(key) for key in file.offset_keys() if key.startswith(("shared", "enc"))}
        except SafetensorError as error:
            raise SfumatoError(f"{path} is damaged: {error}") from error
        except MissingFileError:
            require_extra("transformers", "a T5 without a single model.safetensors")
            from transformers import T5EncoderModel

            weights = load_transformers_model(T5EncoderModel, self.config.encoder, "a T5 text encoder").state_dict()
        return {key: value.to(self.runtime.device, torch.float32) for key, value in weights.items()}


def run_t5_encoder(config: T5Config, weights: dict[str, Tensor], token_ids: Tensor) -> Tensor:
    """Return states [batch, length, d_model] of `token_ids` [batch, length], in which -1 is padding."""

    def project(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights[f"encoder.block.{name}.weight"])

    def normalize(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[2:], weights[f"encoder.{name}.weight"], config.layer_norm_epsilon)

    bias_table = weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]  # [buckets, heads]
    buckets = _compute_buckets(token_ids.shape[1], len(bias_table) // 2, config.relative_attention_max_distance)
    bias = torch.where(token_ids[:, None, None] >= 0, bias_table[buckets].permute(2, 0, 1), -math.inf)
    x = weights["shared.weight"][token_ids.clamp(min=0)]
    for index in range(config.num_layers):
        attention, mlp = f"{index}.layer.0.SelfAttention", f"{index}.layer.1.DenseReluDense"
        hidden = normalize(x, f"block.{index}.layer.0.layer_norm")
        q, k, v = (project(hidden, f"{attention}.{part}").unflatten(2, (bias.shape[1], -1)) for part in "qkv")
        hidden = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, scale=1)
        x = x + project(hidden.transpose(1, 2).flatten(2), f"{attention}.o")
        hidden, activate = normalize(x, f"block.{index}.layer.1.layer_norm"), ACTIVATIONS[config.feed_forward_proj]
        if config.feed_forward_proj.startswith("gated"):
            hidden = activate(project(hidden, f"{mlp}.wi_0")) * project(hidden, f"{mlp}.wi_1")
        else:
            hidden = activate(project(hidden, f"{mlp}.wi"))
        x = x + project(hidden, f"{mlp}.wo")
    return normalize(x, "final_layer_norm")


def pad_features(features: Sequence[Tensor]) -> Tensor:
    """Stack text features as [texts, tokens, width], with zero rows as padding."""
    return pad_sequence(list(features), batch_first=True).float()


def _compute_buckets(length: int, count: int, max_distance: int) -> Tensor:
    """Return relative position buckets [queries, keys]: `count` per direction, half exact and half logarithmic."""
    offsets, exact = torch.arange(length) - torch.arange(length)[:, None], count // 2
    logarithmic = (offsets.abs().clamp(min=1) / exact).log() / math.log(max_distance / exact) * (count - exact)
    distant = (exact + logarithmic.long()).clamp(max=count - 1)
    return count * (offsets > 0) + torch.where(offsets.abs() < exact, offsets.abs(), distant)


def _locate_file(config: TextConfig, name: str, description: str | None = None) -> Path:
    if not Path(config.encoder).is_dir():
        return download_file(config.encoder, name, description)
    if not (Path(config.encoder) / name).is_file():
        raise MissingFileError(f"the text encoder {config.encoder} has no {name}")
    return Path(config.encoder) / name


def _fold_text(text: str) -> str:
    return strip_accents(text.casefold().translate(str.maketrans("‘’“”–—", "''\"\"--")))  # noqa: RUF001
