"""The model file: safetensors, with plain data as JSON. Nothing in it is pickled."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastrec.files import replacing

FORMAT = 2
# A tensor of UTF-8 bytes, since the ids of a large catalog outgrow a safetensors header.
_RECORD = "record.json"


def checksum(tensors: dict[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def write(path: str | os.PathLike[str], tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    tensors = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    tensors[_RECORD] = torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)
    metadata = {"fastrec_format": str(FORMAT), "crc32": checksum(tensors)}
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            raise OSError(error) from error


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no model file {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a fastrec model: {error}") from error
    version = metadata.get("fastrec_format", "")
    if not version.isdecimal():
        raise ValueError(f"{path} is not a fastrec model")
    if int(version) > FORMAT:
        raise ValueError(f"{path} has format {version}, from a newer fastrec: upgrade to read it")
    if metadata.get("crc32") != checksum(tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    record = json.loads(tensors.pop(_RECORD).numpy().tobytes())
    if int(version) == 1:
        _from_format_1(record["model"], record["options"])
    return tensors, record


def _from_format_1(model: str, options: dict[str, Any]) -> None:
    """Spells out what its RepeatNet had no options for."""
    if model == "repeatnet":
        options |= {"scale": 14.0, "cues": False, "trend": False}
    for member in options["members"] if model == "blend" else ():
        _from_format_1(*member)


def section(entries: dict[str, Any], name: str) -> dict[str, Any]:
    """Those whose keys start with `name` and a dot, without that."""
    return {x.partition(".")[2]: y for x, y in entries.items() if x.partition(".")[0] == name}
