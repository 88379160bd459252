"""Runs the model: encodes images, prefills prefixes, and advances sequences by one step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from misclick.agents.local.attention_collector import build_attention
from misclick.agents.local.engine.attention import (
    DecodeBatch,
    DecodeSegment,
    PrefillBatch,
    QueryToken,
    SegmentGroup,
)
from misclick.agents.local.engine.kv_cache import KVCache, KVCacheTree
from misclick.agents.local.engine.layers import build_encoder_inputs, replace_slow_modules
from misclick.agents.local.engine.sampler import SamplingParameters, sample_tokens, unpack_samples
from misclick.agents.local.engine.transfer import copy_to_device, copy_to_host
from misclick.agents.local.preprocessing import VisionInputs
from misclick.agents.local.sequence import GenerationSequence
from misclick.agents.local.tokenizer import ChatTokenizer
from misclick.utils.arrays import Ints

_MAX_SEGMENT_TOKENS = 64
_MAX_SHORT_SEGMENT_TOKENS = 16
"""Longer segments get a separate attention call, so that decoding is not padded to a prompt's length."""
_SAMPLING_CHUNK_SIZE = 256


class EncodedImage(NamedTuple):
    features: list[Tensor]
    """The image tokens' embeddings, then what Qwen3-VL adds to them after each of its first layers."""
    grid: Tensor | None
    placeholder: str


class Prefix(NamedTuple):
    token_ids: Tensor
    position_ids: Tensor
    image: EncodedImage


@dataclass(eq=False)
class RunningSequence:
    sequence: GenerationSequence
    tree: KVCacheTree
    suffix_ids: list[int]
    """The prompt's tokens after the prefix."""
    path: Ints = field(default_factory=lambda: np.empty(0, int))
    """The slots of the tokens after the prefix that are cached."""
    has_internals: bool = False

    @property
    def is_complete(self) -> bool:
        sequence = self.sequence
        return sequence.finish_reason is not None and (
            self.has_internals or not sequence.request.wants or not sequence.has_answer_tokens
        )


class ModelRunner:
    """Owns the key-value cache. Only one thread may use it."""

    def __init__(self, model: Any, tokenizer: ChatTokenizer) -> None:
        replace_slow_modules(model)
        self._model, self._tokenizer, self._decoder = model, tokenizer, model.get_decoder()
        self._device = model.device
        self.cache = KVCache()

    def encode_images(self, images: Sequence[VisionInputs]) -> list[EncodedImage]:
        """Encode `images`, with one pass for those of equal grids. An Idefics image is already a batch."""
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[index if image.grid is None else str(image.grid.tolist())].append(index)
        encoded = {}
        for indices in indices_by_shape.values():
            pixel_values = torch.cat([copy_to_device(images[i].pixel_values, self._device) for i in indices])
            options = {}
            if (grid := images[indices[0]].grid) is not None:
                options = build_encoder_inputs(
                    self._model.base_model.visual, grid.repeat(len(indices), 1), self._device
                )
            output = self._model.get_image_features(pixel_values, **options, return_dict=True)
            for index, *features in zip(
                indices, output.pooler_output, *output.get("deepstack_features", ()), strict=True
            ):
                # A view would keep the whole batch in memory.
                features = [tensor.clone() for tensor in features]
                encoded[index] = EncodedImage(features, grid, images[index].placeholder)
        return [encoded[index] for index in range(len(images))]

    def prefill_prefixes(self, prefixes: Sequence[Prefix]) -> list[KVCacheTree]:
        """Compute the keys and values of `prefixes` in one pass, and return a tree for each."""
        trees = [
            KVCacheTree(self.cache, len(prefix.token_ids), int(prefix.position_ids.max()) + 1)
            for prefix in prefixes
        ]
        token_ids = torch.cat([prefix.token_ids for prefix in prefixes])
        position_ids = torch.cat([prefix.position_ids for prefix in prefixes], -1)
        image_rows = (token_ids == self._model.config.image_token_id).nonzero()[:, 0]
        features = [
            torch.cat(parts) for parts in zip(*(prefix.image.features for prefix in prefixes), strict=True)
        ]
        token_ids, position_ids, image_rows = (
            copy_to_device(tensor, self._device) for tensor in (token_ids, position_ids, image_rows)
        )
        batch = PrefillBatch(self.cache, trees, self._device)
        self._run_decoder(batch, token_ids, position_ids, image_rows, features)
        return trees

    def run_step(self, running: Sequence[RunningSequence], max_batch_tokens: int) -> None:
        """Advance each sequence, with one transfer to the host.

        An unfinished sequence gets its next token, or all of its forced tokens. A finished one gets the hidden
        state and attention statistics that its request needs, from a second pass over its answer.

        Args:
            running: Sequences that are not complete.
            max_batch_tokens: The most tokens in one forward pass.
        """
        # A finished sequence that was restarted must first fill the cache again.
        generating = [entry for entry in running if not (entry.sequence.finish_reason and len(entry.path))]
        finished = [entry for entry in running if entry.sequence.finish_reason and len(entry.path)]
        segments, targets = _build_generation_segments(generating)
        answer_segments = [_build_answer_segment(entry) for entry in finished]
        needs_attention = [False] * len(segments) + [
            "attention" in e.sequence.request.wants for e in finished
        ]
        states, row_starts, collected = self._run_segments(
            segments + answer_segments, needs_attention, max_batch_tokens
        )
        row_by_slot = {
            int(token.path[-1]): start + offset
            for segment, start in zip(segments, row_starts, strict=False)
            for offset, token in enumerate(segment.tokens)
        }
        samples = [states.new_empty((0, 4), dtype=torch.float32)]
        for start in range(0, len(targets), _SAMPLING_CHUNK_SIZE):
            chunk = targets[start : start + _SAMPLING_CHUNK_SIZE]
            rows = copy_to_device([row_by_slot[target.slot] for target in chunk], states.device)
            logits = self._model.get_output_embeddings()(states.index_select(0, rows))
            parameters = [
                SamplingParameters.from_sequence(target.sequence, target.position) for target in chunk
            ]
            samples.append(sample_tokens(logits, parameters, self._tokenizer).to(states.device))
        means = [
            states[start : start + len(segment.tokens)].mean(0, dtype=torch.float32)
            for segment, start in zip(answer_segments, row_starts[len(segments) :], strict=True)
        ]
        host_samples, *internals = copy_to_host([torch.cat(samples), *means, *collected.values()])
        for target, sample in zip(targets, unpack_samples(host_samples), strict=True):
            if target.sequence.finish_reason is None:
                target.sequence.append_token(sample)
        for entry, mean in zip(finished, internals, strict=False):
            entry.sequence.hidden_state = mean.tolist() if "hidden" in entry.sequence.request.wants else None
            entry.has_internals = True
        for index, statistics in zip(collected, internals[len(means) :], strict=True):
            token_count = len(answer_segments[index - len(segments)].tokens)
            finished[index - len(segments)].sequence.attention = build_attention(
                statistics.tolist(), token_count
            )

    def _run_segments(
        self, segments: Sequence[DecodeSegment], needs_attention: Sequence[bool], max_batch_tokens: int
    ) -> tuple[Tensor, list[int], dict[int, Tensor]]:
        """Return the final hidden states, each segment's first row, and attention statistics by segment."""
        states, row_starts, row_count = [], [0] * len(segments), 0
        statistics: dict[int, Tensor] = {}
        for batch_indices in _split_into_batches(segments, max_batch_tokens):
            indices_by_kind = defaultdict(list)
            for index in batch_indices:
                is_short = len(segments[index].tokens) <= _MAX_SHORT_SEGMENT_TOKENS
                indices_by_kind[needs_attention[index], is_short].append(index)
            groups = []
            for (collects_attention, _), indices in indices_by_kind.items():
                layer_count = len(self._decoder.layers) if collects_attention else None
                groups.append(SegmentGroup([segments[index] for index in indices], layer_count))
                for index in indices:
                    row_starts[index], row_count = row_count, row_count + len(segments[index].tokens)
            batch = DecodeBatch(self.cache, groups, self._device)
            states.append(self._run_decoder(batch, batch.token_ids, batch.position_ids[None]))
            for group, indices in zip(groups, indices_by_kind.values(), strict=True):
                if group.collector:
                    statistics.update(zip(indices, group.collector.stack_statistics(), strict=True))
        return self._decoder.norm(torch.cat(states)), row_starts, statistics

    def _run_decoder(
        self,
        batch: PrefillBatch | DecodeBatch,
        token_ids: Tensor,
        position_ids: Tensor,
        image_rows: Tensor | None = None,
        features: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return the last layer's output, [tokens, hidden size], before the final norm.

        A prefill needs only keys and values, so it skips the last layer's MLP and returns that layer's input.
        """
        states = self._decoder.embed_tokens(token_ids[None])
        position_embeddings = self._decoder.rotary_emb(states, position_ids.to(states.device))
        for index, layer in enumerate(self._decoder.layers):
            if image_rows is not None and index < len(features):
                merge_rows = states[0].index_add_ if index else states[0].index_copy_
                merge_rows(0, image_rows.to(states.device), features[index].to(states))
            options = {"position_embeddings": position_embeddings, "attention_mask": None, "batch": batch}
            if isinstance(batch, PrefillBatch) and layer is self._decoder.layers[-1]:
                layer.self_attn(layer.input_layernorm(states), **options)
            else:
                states = layer(states, **options)
        return states[0]


class _SamplingTarget(NamedTuple):
    sequence: GenerationSequence
    position: int
    """The index of the token to sample among the sequence's generated tokens."""
    slot: int
    """The slot of the token that predicts it."""


def _build_generation_segments(
    running: Sequence[RunningSequence],
) -> tuple[list[DecodeSegment], list[_SamplingTarget]]:
    """Extend each path, and return the tokens to compute, each once and after its ancestors."""
    tokens_by_tree: dict[KVCacheTree, dict[int, QueryToken]] = defaultdict(dict)
    targets = []
    for entry in running:
        sequence, tokens = entry.sequence, tokens_by_tree[entry.tree]
        token_ids = entry.suffix_ids + (sequence.forced_ids[:-1] or sequence.token_ids)
        path, new_count = entry.tree.extend_path(entry.path, token_ids[len(entry.path) :])
        entry.path = path
        first_new = len(path) - new_count
        first_target = min(len(path), len(entry.suffix_ids) + len(sequence.token_ids)) - 1
        for index in range(min(first_new, first_target), len(path)):
            slot = int(path[index])
            tokens.setdefault(slot, QueryToken(token_ids[index], path[: index + 1], index < first_new))
            if index >= first_target:
                targets.append(_SamplingTarget(sequence, index - len(entry.suffix_ids) + 1, slot))
    segments = []
    for tree, tokens in tokens_by_tree.items():
        ordered = list(tokens.values())
        starts = range(0, len(ordered), _MAX_SEGMENT_TOKENS)
        segments += [DecodeSegment(tree, ordered[start : start + _MAX_SEGMENT_TOKENS]) for start in starts]
    return segments, targets


def _build_answer_segment(entry: RunningSequence) -> DecodeSegment:
    """Return the cached tokens that predict the answer's tokens."""
    token_ids = entry.suffix_ids + entry.sequence.token_ids[:-1]
    indices = range(len(entry.suffix_ids) + entry.sequence.answer_start - 1, len(token_ids))
    return DecodeSegment(entry.tree, [QueryToken(token_ids[i], entry.path[: i + 1], True) for i in indices])


def _split_into_batches(segments: Sequence[DecodeSegment], max_tokens: int) -> Iterator[list[int]]:
    """Yield consecutive indices of `segments` with at most `max_tokens` tokens, or a single longer segment."""
    indices: list[int] = []
    token_count = 0
    for index, segment in enumerate(segments):
        if indices and token_count + len(segment.tokens) > max_tokens:
            yield indices
            indices, token_count = [], 0
        indices.append(index)
        token_count += len(segment.tokens)
    yield indices
