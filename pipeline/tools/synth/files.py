"""Which files a synthetic checkpoint has, and which tensors are in each."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from deltafin_pipe.checkpoint.tensorfiles import encode_header
from deltafin_pipe.readers.formats import deltafin
from deltafin_pipe.readers.layout import Layout
from deltafin_pipe.readers.tensors import ITEM_BYTES, Tensor

_LAYER = re.compile(r"\.layers\.\d+\.")
_PATCH, _POSITIONS, _MERGED_PATCHES = 14, 64, 4


class File(NamedTuple):
    name: str  # relative to the checkpoint's folder
    header: bytes
    tensors: Sequence[Tensor]
    blank: bool = False  # its data is left as a hole
    links: Sequence[str] = ()  # the names of its hard links

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors)


def shard_files(layout: Layout, config: Mapping[str, Any]) -> list[File]:
    """The published shards: one a layer, then the embedding and head, the projector, the tower."""
    layers = config["text_config"]["num_hidden_layers"]
    groups: list[list[Tensor]] = [[] for _ in range(layers + 1)]
    for _, span in layout.trunk_ranges():
        groups[layers if span.layer is None else span.layer] += span.tensors
    for layer in layout.experts.layers:
        groups[layer] += (t for _, span in layout.layer_ranges(layer) for t in span.tensors)
    groups += _vision_tensors(config)
    files = []
    for number, tensors in enumerate(groups, 1):
        tensors.sort(key=lambda tensor: (-ITEM_BYTES[tensor.dtype], tensor.name))
        name = f"model-{number:05}-of-{len(groups):06}.safetensors"
        files.append(File(name, encode_header(tensors), tensors, blank=number > layers + 1))
    return files


def shard_index(files: Sequence[File]) -> str:
    index = {
        "metadata": {"total_size": sum(file.size - len(file.header) for file in files)},
        "weight_map": {tensor.name: file.name for file in files for tensor in file.tensors},
    }
    return json.dumps(index, indent=2)


def _vision_tensors(config: Mapping[str, Any]) -> Iterator[list[Tensor]]:
    """The projector's and vision tower's shards. They are unused, but a loader must skip them."""
    vision, text_size = config["vision_config"], config["text_config"]["hidden_size"]
    size, inner, qkv = (vision[f"{k}_size"] for k in ("vt_hidden", "vt_intermediate", "qkv_hidden"))
    merged = _MERGED_PATCHES * size
    projector = {
        "post_norm": (text_size,),
        "proj.0": (merged, merged),
        "proj.2": (text_size, merged),
    }
    yield [Tensor(f"mm_projector.{name}.weight", "BF16", s) for name, s in projector.items()]
    block = {
        "mlp.fc0": (inner, size),
        "mlp.fc1": (size, inner),
        "norm0": (size,),
        "norm1": (size,),
        "wo": (size, qkv),
        "wqkv": (3 * qkv, size),
    }
    tower: dict[str, tuple[int, ...]] = {
        "encoder.final_layernorm": (size,),
        "patch_embed.pos_emb": (_POSITIONS, _POSITIONS, size),
        "patch_embed.proj": (size, 3, _PATCH, _PATCH),
    }
    for n in range(vision["vt_num_hidden_layers"]):
        tower |= {f"encoder.blocks.{n}.{name}": shape for name, shape in block.items()}
    yield [Tensor(f"vision_tower.{name}.weight", "BF16", s) for name, s in tower.items()]


def linked_files(layout: Layout) -> list[File]:
    """Deltafin's layout. Layers share their experts and matrices, but not gates or vectors."""
    alike: dict[Tensor, list[Tensor]] = {}
    for weight in layout.trunk.values():
        (tensor,) = weight.tensors
        own = weight.role == "vector" or weight.name.endswith(".gate")
        key = tensor if own else tensor._replace(name=_LAYER.sub(".", tensor.name))
        alike.setdefault(key, []).append(tensor)
    files = []
    for tensors in alike.values():
        names = [f"{deltafin.TENSORS}/{tensor.name}" for tensor in tensors]
        files.append(File(names[0], b"", tensors[:1], links=names[1:]))
    layers = layout.experts.layers
    for expert, (_, span) in enumerate(layout.layer_ranges(layers[0])):
        names = [f"{deltafin.EXPERTS}/{deltafin.expert_file(layer, expert)}" for layer in layers]
        files.append(File(names[0], b"", span.tensors, links=names[1:]))
    return files
