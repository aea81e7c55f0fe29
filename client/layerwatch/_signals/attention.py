"""Each attention layer's largest logit and its entropy, from a few queries of one row."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from layerwatch._hooks.layers import Layer
from layerwatch._kernels import layouts
from layerwatch._recording.signal_log import Value
from layerwatch._signals.entropy import entropy
from layerwatch._signals.inner_calls import InnerCalls, names_in_forward
from layerwatch_proto.parts import Array
from layerwatch_proto.signals import ATTENTION_AHEAD, ATTENTION_ENTROPY, ATTENTION_LOGIT

_NAMED = re.compile("Attention|Attn|MHA|GQA|MLA")
_FUSED, _MULTI_HEAD = (
    functional.scaled_dot_product_attention,
    functional.multi_head_attention_forward,
)
_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_MULTI_HEAD_SIGNATURE = inspect.signature(_MULTI_HEAD)
_QUERIES, _FEWEST_KEYS = 16, 4
# Of the keys that are read. Past it, the heads take turns.
_MOST_ELEMENTS = 1 << 22
# Masks subtract at least 10,000.
_MASKED = -5000.0


class Attention(InnerCalls):
    """Works the logits out again for fused attention, and takes them from a softmax otherwise."""

    functions = frozenset({_FUSED, _MULTI_HEAD, functional.softmax, torch.softmax, Tensor.softmax})

    def is_likely(self, layer: Layer) -> bool:
        names = names_in_forward(layer)
        if _FUSED.__name__ in names or issubclass(layer.module_type, nn.MultiheadAttention):
            return True
        has_product = not {"transpose", "einsum", "mT", "bmm"}.isdisjoint(names)
        return bool(layer.children) and (_is_named(layer) or ("softmax" in names and has_product))

    def read(
        self, layer: Layer, function: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> Tensor | None:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not all(layouts.is_plain(each) and each.numel() for each in tensors):
            return None
        if function is _FUSED:
            return self._of_fused(dict(zip(_FUSED_ARGUMENTS, args, strict=False)) | kwargs)
        if function is _MULTI_HEAD:
            return self._of_multi_head(_MULTI_HEAD_SIGNATURE.bind(*args, **kwargs).arguments)
        scores, axis = tensors[0], args[1] if len(args) > 1 else kwargs.get("dim")
        if not 3 <= scores.ndim <= 4 or axis not in (-1, scores.ndim - 1):
            return None
        queries, keys = scores.shape[-2:]
        if keys < _FEWEST_KEYS or not (queries == keys or _is_named(layer)):
            return None
        chosen, own = _chosen(queries), scores[self.turn % len(scores)]
        return _summary(own.reshape(-1, queries, keys)[:, chosen].float(), chosen, queries)

    def values(self, layer: str, vector: Array) -> Iterator[Value]:
        (valid, sees_itself, sees_next), heads = vector[:3].tolist(), vector[3:].reshape(2, -1)
        if valid:
            yield Value(ATTENTION_LOGIT, heads[0], layer)
            yield Value(ATTENTION_ENTROPY, heads[1], layer)
        if sees_itself:
            yield Value(ATTENTION_AHEAD, sees_next / sees_itself, layer)

    def _of_fused(self, call: dict[str, Any]) -> Tensor | None:
        query, key, mask = call["query"], call["key"], call.get("attn_mask")
        if not 3 <= query.ndim == key.ndim <= 4 or key.shape[-2] < _FEWEST_KEYS:
            return None
        row = self.turn % len(query)
        masks = [] if mask is None else [mask.expand(*query.shape[:-1], key.shape[-2])[row]]
        query, key = (x.reshape(-1, *x.shape[-2:]) for x in (query[row], key[row % len(key)]))
        return self._of_heads(query, key, masks, bool(call.get("is_causal")), call.get("scale"))

    def _of_multi_head(self, call: dict[str, Any]) -> Tensor | None:
        query, key, heads, width = (
            call["query"],
            call["key"],
            call["num_heads"],
            call["query"].shape[-1],
        )
        if query.ndim != 3 or len(key) < _FEWEST_KEYS:
            return None
        row, bias, masks = self.turn % query.shape[1], call["in_proj_bias"], []
        weights: list[Any] = [call.get("q_proj_weight"), call.get("k_proj_weight")]
        if not call.get("use_separate_proj_weight"):
            weights = call["in_proj_weight"].split(width)
        own = [
            functional.linear(each[:, row].float(), weights[n].float())
            + (0 if bias is None else bias[n * width : (n + 1) * width])
            for n, each in enumerate((query, key))
        ]
        if (mask := call.get("attn_mask")) is not None:
            masks.append(mask if mask.ndim == 2 else mask[row * heads : (row + 1) * heads])
        if (padding := call.get("key_padding_mask")) is not None:
            masks.append(padding[row].expand(len(query), -1))
        # Here, true means that a key is left out.
        masks = [each if each.is_floating_point() else ~each for each in masks]
        query, key = (each.unflatten(1, (heads, -1)).transpose(0, 1) for each in own)
        return self._of_heads(query, key, masks, bool(call.get("is_causal")), None)

    def _of_heads(
        self, query: Tensor, key: Tensor, masks: list[Tensor], is_causal: bool, scale: float | None
    ) -> Tensor:
        """Both are by head, position and feature. Several heads may share a key."""
        heads, queries, width = query.shape
        chosen, stride = _chosen(queries), min(heads * key[0].numel() // _MOST_ELEMENTS + 1, heads)
        own = slice(self.turn % stride, None, stride)
        of_keys = torch.arange(heads, device=key.device)[own] // (heads // len(key))
        logits = query[own, chosen].float() @ key.index_select(0, of_keys).float().mT
        logits *= width**-0.5 if scale is None else scale
        for mask in masks:
            part = mask.expand(heads, queries, -1)[own, chosen]
            logits = logits + part if part.is_floating_point() else logits.where(part, -torch.inf)
        if is_causal:
            places = torch.arange(max(queries, key.shape[1]), device=key.device)
            logits.masked_fill_(places[: key.shape[1]] > places[chosen, None], -torch.inf)
        return _summary(logits, chosen, queries)


def _is_named(layer: Layer) -> bool:
    return bool(_NAMED.search(layer.module_type.__name__))


def _chosen(queries: int) -> slice:
    """Under a causal mask, early queries have few keys, and the last has none ahead."""
    first, end = queries // 4, max(queries - 1, 1)
    return slice(first, end, -(-(end - first) // _QUERIES))


def _summary(logits: Tensor, chosen: slice, queries: int) -> Tensor:
    """Three counts of queries, and then each head's largest logit, and each one's mean entropy."""
    is_seen = ~(logits < _MASKED)
    logits, is_valid = logits.where(is_seen, -torch.inf), is_seen.any(2)
    entropies = entropy(logits.log_softmax(2)).where(is_valid, 0)
    counts = [is_valid.sum(1).min(), *logits.new_zeros(2)]
    if logits.shape[2] == queries:
        places = torch.arange(queries, device=logits.device)[chosen, None]
        sees_itself, sees_next = (is_seen[0].gather(1, places + ahead) for ahead in (0, 1))
        # A key that no query sees is padding, and says nothing of a causal mask.
        is_telling = sees_itself & is_seen[0].any(0)[places + 1]
        counts[1:] = is_telling.sum(), (is_telling & sees_next).sum()
    heads = logits.amax((1, 2)), entropies.sum(1) / is_valid.sum(1)
    return torch.cat([torch.stack([each.float() for each in counts]), *heads])
