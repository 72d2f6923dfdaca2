"""Finding calls that a model accepts, by trying the usual layouts of each argument."""

import inspect
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from tiny_models.configs import parts

Call = dict[str, Any]

_LENGTH, _PADDING = 12, 4
_SAMPLES = 3840  # A multiple of the usual codecs' hops.
_MOST_PLACEHOLDERS = 400
_MOST_PIXELS = 512 * 512
_MEDIA = {
    "image": ("pixel_values", "image_pixel_values", "pixel_values_videos", "hidden_states"),
    "audio": ("input_features", "audio_input_features", "audio_mel", "input_values", "latents"),
    "series": ("past_values",),
}
_AUDIO_MASKS = (
    *("input_features_mask", "feature_attention_mask", "audio_mel_mask", "input_values_mask"),
    "padding_mask",
)


class Search:
    """One plain call for each medium that the model takes, beside its text if it takes any."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.takes = inspect.signature(model.forward).parameters
        self.found: list[Call] = []
        self.failures: dict[str, Exception] = {}
        for medium, names in _MEDIA.items():
            if name := next((name for name in names if name in self.takes), None):
                layouts = {"image": self._images, "audio": self._sounds, "series": self._series}
                self._find(name, medium, layouts[medium](name))
        if not self.found:
            self._find("text", "text", iter([{}]))

    def calls(self) -> Iterator[Call]:
        """Each plain call, then padded on the right and on the left where the model allows it."""
        for call in self.found:
            yield call
            masks = {n: x for n, x in call.items() if n.endswith("mask") and x.all()}
            for name in ("input_ids", "decoder_input_ids"):
                mask_name = name.replace("input_ids", "attention_mask")
                if name in call and mask_name in self.takes:
                    masks[mask_name] = torch.ones(call[name].shape[:2], dtype=torch.long)
            for left in (False, True) if "input_ids" in call else (False,):
                padded = call | {n: _padded(n, mask, left) for n, mask in masks.items()}
                if masks and self._error(padded) is None:
                    yield padded

    def _find(self, name: str, medium: str, layouts: Iterator[Call]) -> None:
        medium = "video" if "video" in name else medium
        token = self._size(f"{medium}_token_id", f"{medium}_token_index")
        for layout, text in itertools.product(layouts, self._texts()):
            counts = [4 if token and "input_ids" in text else 0]
            for count in counts:
                call = self._required() | self._with_placeholders(text, token, count) | layout
                call = {n: x for n, x in call.items() if n in self.takes}
                if (error := self._error(call)) is None:
                    self.found.append(call)
                    self.failures.pop(name, None)
                    return
                self.failures.setdefault(name, error)
                if count and len(counts) == 1:
                    counts += _counts_in(str(error), self._size("hidden_size", part="text") or 1)

    def _error(self, call: Call) -> Exception | None:
        try:
            with torch.no_grad():
                self.model(**call)
        except Exception as error:
            return error.with_traceback(None)  # Its frames hold activations.
        return None

    def _size(self, *names: str, part: str = "") -> Any:
        """The first of these fields, looking first in the config of the `part` of the model."""
        configs = parts(self.model.config)
        named = [v for c in configs for n, v in vars(c).items() if part and n == f"{part}_config"]
        first = [config for config in named if isinstance(config, PreTrainedConfig)]
        fields = (vars(c).get(name) for c in (*first, *configs) for name in names)
        return next(filter(None, fields), None)

    def _texts(self) -> Iterator[Call]:
        ids = torch.randint(3, 30, (2, _LENGTH))
        text = {"input_ids": ids, "qformer_input_ids": ids, "decoder_input_ids": ids[:, :7]}
        text = {name: x for name, x in text.items() if name in self.takes}
        if "bbox" in self.takes:
            text["bbox"] = torch.randint(0, 50, (2, _LENGTH, 4)).sort().values
        if "task_inputs" in self.takes:
            text["task_inputs"] = torch.rand(2, self._size("task_seq_len"))
        yield text
        if "encoder_hidden_states" in self.takes:
            width = self._size("encoder_hidden_size", "hidden_size") or 1
            yield text | {"encoder_hidden_states": torch.randn(2, 9, width)}
        if "input_ids" in text and "attention_mask" in self.takes:
            yield text | {"attention_mask": torch.ones_like(ids)}
        if text and (books := self._size("num_codebooks", "num_channels", part="decoder")):
            name = "decoder_input_ids" if "decoder_input_ids" in text else "input_ids"
            for count in (books, books + 1):
                yield text | {name: torch.randint(3, 30, (2, _LENGTH, count))}

    def _with_placeholders(self, text: Call, token: int, count: int) -> Call:
        """The medium's tokens go in the middle, clear of the padding."""
        if not count or text["input_ids"].ndim != 2:
            return text
        before, after = text["input_ids"].chunk(2, dim=1)
        ids = torch.cat([before, torch.full((2, count), token), after], dim=1)
        kinds = (ids == token).long()
        marks = ["mm_token_type_ids", "token_type_ids"]
        ones = {"attention_mask": torch.ones_like(ids)} if "attention_mask" in text else {}
        return text | {"input_ids": ids} | dict.fromkeys(marks, kinds) | ones

    def _required(self) -> Call:
        """Hidden states that another model would give."""
        width = self._size("hidden_size") or 1
        return {
            name: torch.randn(2, _LENGTH, width)
            for name, parameter in self.takes.items()
            if parameter.default is parameter.empty and re.search("(embeds|_states)$", name)
        }

    def _entries(self, part: str) -> list[Any]:
        """The first layer of the `part` of the model, and of the whole, which may take an input."""
        kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
        layers = {n: m for n, m in self.model.named_modules() if isinstance(m, kinds)}
        return [m for n, m in layers.items() if re.search(part, n)][:1] + [*layers.values()][:1]

    def _images(self, name: str) -> Iterator[Call]:
        colours = self._size("num_channels", "in_channels", part="vision")
        colours = colours if type(colours) is int and colours <= 4 else 3
        size = self._size("image_size", "img_size", part="vision") or 64
        sides = (size, size) if isinstance(size, int) else tuple(size)[-2:]
        patch = self._size("patch_size", part="vision")
        widths = dict.fromkeys(layer.weight[0].numel() for layer in self._entries("patch"))

        if any("grid" in argument for argument in self.takes):  # Patches, packed end to end.
            grid = torch.tensor([[1, 4, 4], [1, 4, 4]])
            if "input_ids" not in self.takes:
                grid[1, 2] = 8
            count = int(grid.prod(1).sum())
            shapes: list[tuple[int, ...]] = [(count, width) for width in widths]
            if type(patch) is int:
                shapes += [(*lead, colours, patch, patch) for lead in ((count,), (1, count))]
            merge = torch.full((2,), self._size("spatial_merge_size", "merge_size") or 1)
            grids = dict.fromkeys(["grid_thw", "image_grid_thw"], grid)
            merges = dict.fromkeys(["merge_sizes", "image_merge_sizes"], merge)
            yield from ({name: torch.randn(shape)} | grids | merges for shape in shapes)
        if name == "hidden_states":
            return

        frames = self._size("num_frames", "frames_per_clip", part="vision") or 2
        for height, width in dict.fromkeys([sides, (64, 64)]):
            others: Call = {"image_sizes": torch.tensor([[height, width]] * 2)}
            others["pixel_mask"] = torch.ones(2, height, width, dtype=torch.long)
            for lead in dict.fromkeys([(), (1,), (2,), (frames,)]):
                if math.prod(lead) * height * width <= _MOST_PIXELS:
                    mask = torch.ones(2, *lead, height, width, dtype=torch.bool)
                    others["pixel_attention_mask"] = mask
                    yield {name: torch.randn(2, *lead, colours, height, width)} | others

        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        others = dict.fromkeys(["pixel_position_ids", "image_position_ids"], places)
        others["spatial_shapes"] = torch.tensor([[6, 6]] * 2)
        others["pixel_attention_mask"] = torch.ones(2, 36, dtype=torch.long)
        yield from ({name: torch.randn(2, 36, width)} | others for width in widths)

    def _sounds(self, name: str) -> Iterator[Call]:
        named = self._size("num_mel_bins", "input_feat_size", "feature_size", part="audio")
        entries = [layer.weight.shape[1] for layer in self._entries("audio|speech")]
        bins = [size for size in dict.fromkeys([named, *entries, 80, 128]) if size and size > 1]
        usual = [12] if name == "latents" else [200, 128]  # A latent is thousands of samples.
        lengths = dict.fromkeys([*usual, self._size("max_length") or usual[0]])
        layouts = [((2, _SAMPLES), _SAMPLES), ((2, 1, _SAMPLES), _SAMPLES)]
        layouts = layouts if name == "input_values" else []
        for size, length in itertools.product(bins, lengths):
            shapes = (2, size, length), (2, length, size), (2, 1, length, size)
            layouts += [(shape, length) for shape in shapes if length <= 3000]
        names = [*_AUDIO_MASKS, *([] if "input_ids" in self.takes else ["attention_mask"])]
        for shape, length in layouts:
            sound = {name: torch.randn(shape)}
            for dtype in (torch.long, torch.bool) if self.takes.keys() & names else ():
                yield sound | dict.fromkeys(names, torch.ones(2, length, dtype=dtype))
            yield sound

    def _series(self, name: str) -> Iterator[Call]:
        length = (self._size("context_length") or 32) + max(self._size("lags_sequence") or [0])
        for shape in (2, length), (2, length, self._size("num_input_channels") or 1):
            yield {
                name: torch.randn(shape),
                "past_values_padding": torch.zeros(shape, dtype=torch.long),
                "freq": torch.zeros(2, 1, dtype=torch.long),
                "past_time_features": torch.randn(2, length, self._size("num_time_features") or 0),
                "past_observed_mask": torch.ones(shape),
            }


def _counts_in(message: str, width: int) -> list[int]:
    """A model that wants another number of placeholders says how many features it has."""
    numbers = map(int, re.findall(r"\d+", message)) if "token" in message.lower() else ()
    counts = {number // share for number in numbers for share in (1, 2, 2 * width)}
    return sorted(count for count in counts - {4} if 0 < count <= _MOST_PLACEHOLDERS)


def _padded(name: str, mask: torch.Tensor, left: bool) -> torch.Tensor:
    """Hide one end of the second item. Only text is ever padded on the left."""
    mask, is_text = mask.clone(), name.endswith("attention_mask") and "pixel" not in name
    if left and name == "attention_mask":
        mask[1, :_PADDING] = 0
    elif is_text and mask.shape[1] < 100:
        mask[1, -_PADDING:] = 0
    else:
        mask[1, ..., -(mask.shape[-1] // 3) :] = 0
    return mask
