"""The in-graph preprocessing of an exported model, and the metadata that describes its inputs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from occ_lightning.data import Encoder, ImagePreprocessor, TablePreprocessor
from occ_lightning.data.preprocessing import handwriting
from occ_lightning.data.preprocessing.arrays import ArrayEncoder, ArrayInputs, encode_batch
from occ_lightning.data.preprocessing.empty_inputs import is_blank
from occ_lightning.data.preprocessing.tabular import TableEncoder, TableInputs, scale_numbers
from occ_lightning.models import CodeClassifier
from occ_lightning.tables import TextColumn, cells

OUTPUT_NAMES = ("classes", "probabilities")
_MISSING_CODE, _UNKNOWN_CODE = -1, -2

Inputs = Tensor | dict[str, Tensor]


class TensorInput(nn.Module):
    """Preprocesses a single input tensor of images or feature rows."""

    def __init__(self, model: CodeClassifier) -> None:
        super().__init__()
        self.spec, self.offsets = model.spec, model.input_encoding.offsets
        self.dtype, self.is_image = self.spec.storage_dtype, len(self.spec.input_shape) == 3
        self.names = ["images" if self.is_image else "inputs"]
        self.groups = {self.names[0]: self.names}

    def stack_columns(self, inputs: Any) -> Any:
        return inputs

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the network's inputs and, for handwriting, a mask of the blank images."""
        inputs = inputs.to(self.dtype)  # `torch.export` traces this as a dtype assertion.
        is_empty = is_blank(inputs.float()) if self.spec.handwriting else None
        return encode_batch(inputs, self.spec), is_empty

    def sample_inputs(self, row_count: int) -> tuple[Tensor, Encoder]:
        """Return random inputs, and the encoder that `training.predict` would use for them."""
        shape, value_range = (row_count, *self.spec.input_shape), self.spec.value_range
        if self.dtype is torch.uint8:
            values = torch.randint(2 if value_range == "binary" else 256, shape, dtype=self.dtype)
        else:
            create_random = torch.rand if value_range == "fractions" else torch.randn
            values = create_random(shape, dtype=self.dtype)
            for index, (center, scale) in self.offsets.items():
                values[:, index] = center + scale * values[:, index]
        return values, ArrayEncoder(ArrayInputs(values, "the sample"), self.spec)

    def get_metadata(self) -> dict[str, Any]:
        preprocessor, shape = self.spec.preprocessor, self.spec.input_shape
        dtype = str(self.dtype).removeprefix("torch.")
        metadata: dict[str, Any] = {"input": self.names[0], "dtype": dtype, "shape": list(shape)}
        is_pixels = self.is_image and self.spec.value_range in ("bytes", "fractions")
        if not (is_pixels and shape[0] in (1, 3)):
            steps = ["Give the values as the training data held them, with no further scaling."]
            names = getattr(preprocessor, "feature_names", [])
            return {"kind": "array", **metadata, "feature_names": names, "steps": steps}
        images = (
            preprocessor if isinstance(preprocessor, ImagePreprocessor) else ImagePreprocessor()
        )
        metadata["handwriting"] = images.handwriting
        scaling = "values from 0 to 255" if dtype == "uint8" else "8-bit values divided by 255"
        last_step = f"Stack the images as {dtype} (batch, channels, height, width), with {scaling}."
        if images.handwriting:
            # Omit "mode", "height" and "width", so that a client that only resizes images fails
            # instead of skipping `steps`.
            steps = [*_get_handwriting_steps(images.handwriting), last_step]
            return {"kind": "handwriting", **metadata, "steps": steps}
        mode = "L" if shape[0] == 1 else "RGB"
        return {
            "kind": "image",
            **metadata,
            "mode": mode,
            "height": shape[1],
            "width": shape[2],
            "pixel_range": images.pixel_range,
            "steps": [*_get_image_steps(images, mode, *shape[1:]), last_step],
        }


def _get_handwriting_steps(style_name: str) -> list[str]:
    style = handwriting.STYLES[style_name]
    anchor = "centre of mass" if style.centers_by_mass else "bounding box"
    return [
        "Give only images in the training data's form: light ink on black, with the ink's longer "
        f"side {style.box_size}/28 of the image's, and its {anchor} at the centre.",
        "A resized photo or scan does not have that form. Use occ predict for those.",
    ]


def _get_image_steps(images: ImagePreprocessor, mode: str, height: int, width: int) -> list[str]:
    side = 2 * max(height, width)
    if images.pixel_range:
        low, high = images.pixel_range
        depth_step = (
            f"If it has more than 8 bits, take (value - {low!r}) * 256 / {high - low!r}, clip that "
            "to 0 to 255 and round it down."
        )
    else:
        depth_step = (
            "If it has more than 8 bits, bring it to 8. occ predict divides by 1, 256 or 65,536, "
            "the first that holds its values, or stretches values that use under an eighth of that."
        )
    return [
        f"Decode the file. For a JPEG, first call Pillow's draft(None, ({side}, {side})).",
        "Turn the image upright by its EXIF orientation.",
        depth_step,
        "If it has transparency, put it on white.",
        f"Convert it to Pillow's mode {mode}.",
        f"Resize it to width {width} and height {height} by Pillow's BILINEAR filter, which "
        "antialiases. Do not crop it or keep its aspect ratio.",
    ]


class ColumnInputs(nn.Module):
    """Preprocesses a table's feature columns, each a tensor of shape (batch,).

    The graph first stacks the columns of each dtype, so the number of remaining operators is
    independent of the column count.
    """

    def __init__(self, table: TablePreprocessor, is_legacy: bool) -> None:
        super().__init__()
        self.is_legacy = is_legacy
        self.table, self.names, features = table, [], set(table.features)
        for column in table.features:
            name = column
            while name in OUTPUT_NAMES or (name != column and name in features):
                name += "_"
            self.names.append(name)
        numeric_count = len(table.numbers)
        groups = {"numbers": self.names[:numeric_count], "codes": self.names[numeric_count:]}
        self.groups = {group: names for group, names in groups.items() if names}
        scalings = torch.tensor(list(table.numbers.values()), dtype=torch.float64).reshape(-1, 3)
        self.scalings = nn.Buffer(scalings[:, :2].T.contiguous())
        self.missing_flag_columns = nn.Buffer(scalings[:, 2].nonzero()[:, 0])
        vocabularies = list(table.categories.values())
        # The text column index and the category code of each one-hot feature.
        pairs = [(i, code) for i, names in enumerate(vocabularies) for code in range(len(names))]
        self.category_columns = nn.Buffer(torch.LongTensor([column for column, _ in pairs]))
        self.category_codes = nn.Buffer(torch.LongTensor([code for _, code in pairs]))
        # The code of a missing value in each text column.
        self.missing_codes = nn.Buffer(
            torch.LongTensor([x.index("") if "" in x else _MISSING_CODE for x in vocabularies])
        )

    def stack_columns(self, columns: Any) -> dict[str, Tensor]:
        """Stack `columns` into one (batch, columns) tensor per entry of `groups`."""
        return {
            group: torch.stack([columns[name] for name in names], 1)
            for group, names in self.groups.items()
        }

    def forward(self, stacked: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the network's inputs, and a mask of the rows whose values are all missing."""
        features, missing_masks = [], []
        if (numbers := stacked.get("numbers")) is not None:
            missing_masks.append(numbers.isnan())
            features.append(
                scale_numbers(numbers, self.scalings[0], self.scalings[1], self.table.compresses)
            )
            if len(self.missing_flag_columns):
                features.append(missing_masks[0].float().index_select(1, self.missing_flag_columns))
        if (codes := stacked.get("codes")) is not None:
            missing_masks.append(codes == _MISSING_CODE)
            if len(self.category_codes):
                codes = torch.where(missing_masks[-1], self.missing_codes, codes)
                codes = codes.index_select(1, self.category_columns)
                features.append((codes == self.category_codes).float())
        return torch.cat(features, 1), torch.cat(missing_masks, 1).all(1)

    def sample_inputs(self, row_count: int) -> tuple[dict[str, Tensor], Encoder]:
        """Return random columns with missing values and unknown categories, and their encoder."""
        columns, numbers, texts = [], {}, {}
        for name, (center, scale, _) in self.table.numbers.items():
            values = center + torch.randn(row_count, dtype=torch.float64) * (
                scale if scale < math.inf else 1
            )
            columns.append(values.masked_fill(torch.rand(row_count) < 0.1, math.nan))
            numbers[name] = columns[-1].numpy()
        for name, categories in self.table.categories.items():
            valid_codes = [
                index
                for index, category in enumerate(categories)
                if category not in cells.MISSING_TEXT_MARKERS
            ]
            choices = np.array([*valid_codes, _UNKNOWN_CODE, _MISSING_CODE])
            codes = torch.randint(len(choices), (row_count,)).numpy()
            columns.append(torch.from_numpy(choices[codes]))
            texts[name] = TextColumn(
                [*(categories[index] for index in valid_codes), "\0 unknown", ""], codes
            )
        table = TableInputs(numbers, texts, row_count, "the sample", self.table.columns)
        return dict(zip(self.names, columns, strict=True)), TableEncoder(table, self.table)

    def get_metadata(self) -> dict[str, Any]:
        columns = []
        for column, name in zip(self.table.features, self.names, strict=True):
            categories = self.table.categories.get(column)
            schema = (
                {"dtype": "float64"}
                if categories is None
                else {"dtype": "int64", "categories": categories}
            )
            unit = {"unit": "seconds"} if column in self.table.durations else {}
            columns.append({"column": column, "input": name, **schema, **unit})
        return {
            "kind": "table",
            "columns": columns,
            "missing_numbers": sorted({token.casefold() for token in cells.MISSING_NUMBER_MARKERS}),
            "missing_text": sorted(cells.MISSING_TEXT_MARKERS),
            "steps": [
                "Give each column as its own input, of shape (batch,). Strip each cell's spaces.",
                "Give a number as it is, unscaled, and a missing one as NaN. Those are the cells "
                "in missing_numbers, in any letter case.",
                "Where a column's unit is seconds, give each timedelta as its total seconds.",
                f"Give a text cell that is in missing_text as {_MISSING_CODE}.",
                "Give other text as its position in the column's categories. Text of more than one "
                "character is first normalised by NFKC and casefolded, and each run of white space "
                "in it becomes one space.",
                "Failing an exact match, a number matches the one category that has its value, and "
                "a single letter matches that letter in the other case. A date matches the "
                "category that is the same date.",
                *(
                    ["A final full stop is ignored, and true and false match 1 and 0."]
                    if not self.is_legacy
                    else []
                ),
                f"Give text that matches no category as {_UNKNOWN_CODE}.",
            ],
        }
