"""Tiny random models that see images, each with its family's processor, and plain transformers as their oracle."""

import json
import string
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image as Pillow
from PIL import ImageOps
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, processors

from architectures import HYBRID

SEEING = ["smolvlm", "qwen3_5", "gemma3", "llava"]
TESTED = [*SEEING, "qwen2_5_vl", "qwen3_vl"]
TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "pad_token_id": None}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.2}
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
# Line ends merge, as in Gemma's vocabulary. Qwen's tokenizer has other letters for a space and a line end.
LETTERS = [*string.ascii_letters, *string.digits, *" :?.\u0120\u010a", "\n", "\n\n", "\n\n\n"]
BOS, EOS, IMAGE = 1, 2, 3


def _template(image, start=""):
    parts = "{% for part in m.content %}{{ part.text if part.type == 'text' else '" + image + "' }}{% endfor %}"
    turn = "{{ m.role }}:\n{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}<eos>\n"
    return start + "{% for m in messages %}" + turn + "{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"


def _qwen(kind, text, tower, processor="Qwen3VLProcessor"):
    ids = dict(zip(["video_token_id", "vision_start_token_id", "vision_end_token_id"], range(-3, 0), strict=True))
    return {
        "config": (kind, {"head_dim": 8, "rope_parameters": ROPE} | text, QWEN_TOWER | tower),
        "ids": ids,
        "tokens": QWEN_TOKENS,
        "template": _template("<|vision_start|><|image_pad|><|vision_end|>"),
        "processor": {"processor_class": processor},
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
        | {"size": {"shortest_edge": 256, "longest_edge": 1024}},
    }


SQUARE = {"height": 16, "width": 16}
FAMILIES = {
    "smolvlm": {  # It splits a picture into tiles.
        "config": ("idefics3", {"model_type": "llama"}, TOWER),
        "more": {"scale_factor": 2, "pad_token_id": 0},
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "template": _template("<image>", "<bos>"),
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    },
    "qwen3_5": _qwen(  # positions on three axes, and linear attention
        "qwen3_5",
        HYBRID
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}},
        {"num_position_embeddings": 16},
    ),
    "gemma3": {  # An image's tokens all see each other, and are more than the window.
        "config": (
            "gemma3",
            {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
            TOWER,
        ),
        "more": {"mm_tokens_per_image": 16, "initializer_range": 0.2},
        "ids": {"boi_token_id": -2, "eoi_token_id": -1},
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "names": ["image_token", "boi_token", "eoi_token"],
        "template": _template("<start_of_image>", "<bos>"),
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": SQUARE},
    },
    "llava": {  # Its template leaves the beginning-of-text token to the processor.
        "config": ("llava", {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}),
        "tokens": ["<image>"],
        "template": _template("<image>\n"),
        "processor": {"processor_class": "LlavaProcessor", "patch_size": 4, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
        "images": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": SQUARE},
    },
    "qwen2_5_vl": _qwen("qwen2_5_vl", {}, {"window_size": 16, "fullatt_block_indexes": [0]}, "Qwen2_5_VLProcessor"),
    # Its tower also feeds the decoder's first layers.
    "qwen3_vl": _qwen("qwen3_vl", {}, {"num_position_embeddings": 16, "depth": 2, "deepstack_visual_indexes": [0, 1]}),
}


def write_seeing(folder, kind, seed=0, edit=None):
    family = FAMILIES[kind]
    image, *others = family["tokens"]
    words = ["<unk>", "<bos>", "<eos>", image, *LETTERS, *others]
    merges = [("\n", "\n"), ("\n\n", "\n")]
    backend = Backend(models.BPE({word: i for i, word in enumerate(words)}, merges, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(family["tokens"])
    if "qwen" not in kind:
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"unk_token": "<unk>", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<unk>"},
        extra_special_tokens=dict(zip(family.get("names", ()), family["tokens"], strict=False)),
        chat_template=family["template"],
    ).save_pretrained(folder)
    # SmolVLM's files are in transformers 4's layout, and the others in today's.
    files = {"processor_config.json": family["processor"] | {"image_processor": family["images"]}}
    if kind == "smolvlm":
        files = {"processor_config.json": family["processor"], "preprocessor_config.json": family["images"]}
        files["chat_template.json"] = {"chat_template": family["template"]}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    model_type, text, tower = family["config"]
    text = TEXT | text | {"vocab_size": len(words), "bos_token_id": BOS, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(tower), **family.get("more", {})
    )
    config.update({"image_token_id": IMAGE} | {name: len(words) + i for name, i in family.get("ids", {}).items()})
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        if kind == "gemma3":  # It starts at zero, which would hide the image.
            model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
        if edit:
            edit(model)
    model.save_pretrained(folder)
    return str(folder)


def write_picture(path, seed, size=(24, 16), mode="RGB", turned=False):
    """Noise. If it is `turned`, its EXIF tag says that it lies on its side."""
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], len(mode)), dtype=np.uint8)
    exif = Pillow.Exif()
    if turned:
        exif[0x0112] = 6
    Pillow.fromarray(pixels).save(path, exif=exif)
    return path


def plain_processor(path):
    kind = getattr(transformers, transformers.ProcessorMixin.get_processor_dict(path)[0]["processor_class"])
    if "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    with patch.object(kind, "check_argument_for_proper_class"):  # That of videos needs torchvision.
        images = transformers.AutoImageProcessor.from_pretrained(path)
        return kind(images, tokenizer, None, chat_template=tokenizer.chat_template)


class Plain:
    """A model as transformers alone runs it, on one conversation at a time."""

    def __init__(self, path):
        self.processor = plain_processor(path)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)

    def inputs(self, messages):
        """`messages` are as mopd holds them, with images that are files."""
        chat = []
        for message in messages:
            first, *texts = message["content"].split("<image>")
            parts = [{"type": "text", "text": first}]
            for image, text in zip(message.get("images", ()), texts, strict=True):
                picture = ImageOps.exif_transpose(Pillow.open(image.source))
                parts += [{"type": "image", "image": picture}, {"type": "text", "text": text}]
            chat.append({"role": message["role"], "content": [part for part in parts if part.get("text") != ""]})
        asks = messages[-1]["role"] == "user"
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(self.processor.apply_chat_template(chat, add_generation_prompt=asks, **options))

    def logprobs(self, messages, response):
        """[T, vocabulary]"""
        inputs, more = self.inputs(messages), torch.tensor(response, dtype=torch.long)[None]
        following = {"input_ids": more, "attention_mask": 1 + 0 * more}
        following |= {"token_type_ids": 0 * more, "mm_token_type_ids": 0 * more}
        inputs |= {name: torch.cat([inputs[name], following[name]], 1) for name in following.keys() & inputs.keys()}
        with torch.no_grad():
            return self.model(**inputs, use_cache=False).logits[0, -len(response) - 1 : -1].log_softmax(-1).numpy()

    def loss(self, messages, sample):
        """The model's own mean loss on the tokens that the sample's mask chooses."""
        inputs, labels = self.inputs(messages), np.where(sample.mask, sample.response, -100).tolist()
        labels = [-100] * len(sample.prompt) + labels
        labels += [-100] * (inputs["input_ids"].shape[1] - len(labels))
        return self.model(**inputs, labels=torch.tensor([labels]), use_cache=False).loss
