"""The `_extra_state` tensor of a state_dict. See docs/checkpoints.md.

It holds everything except weights that must survive `load_state_dict`, because a state_dict is the
only state that Lightning returns from spawned processes.
"""

import json
from dataclasses import dataclass

import torch
from torch import Tensor

from occ_lightning.data import UNKNOWN_ROWS, DataRecord, DataSpec, SeenRows
from occ_lightning.models.input_encoding import InputEncoding

_SEPARATOR = b"\n"  # `json.dumps` never writes a newline


@dataclass(frozen=True)
class ExtraState:
    spec: DataSpec
    encoding: InputEncoding
    data_record: DataRecord | None
    seen_rows: SeenRows

    def to_tensor(self) -> Tensor:
        headers, arrays = self.seen_rows.serialize()
        records = {"data": self.data_record and self.data_record.to_dict(), "seen_rows": headers}
        documents = [
            json.dumps(document, default=Tensor.tolist).encode()
            for document in (self.spec.to_dict() | self.encoding.to_dict(), records)
        ]
        return convert_bytes_to_tensor(_SEPARATOR.join([*documents, arrays]))

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> ExtraState:
        header_json, _, remainder = tensor.cpu().numpy().tobytes().partition(_SEPARATOR)
        header = json.loads(header_json)
        spec, encoding = DataSpec.from_dict(header), InputEncoding.from_dict(header)
        if not remainder:  # a format 2 state_dict has only the header
            return cls(spec, encoding, None, UNKNOWN_ROWS)
        records_json, _, arrays = remainder.partition(_SEPARATOR)
        records = json.loads(records_json)
        data_record = records["data"] and DataRecord.from_dict(records["data"])
        return cls(spec, encoding, data_record, SeenRows.deserialize(records["seen_rows"], arrays))


def convert_bytes_to_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).clone()
