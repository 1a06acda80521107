"""PyTorch's versions of the large models, on the GPU, with random weights and each at its best."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

NEW_TOKENS, BEAMS = 24, 4  # as exported


def gpt2(dtype: torch.dtype) -> Callable[..., Any]:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).to("cuda", dtype).eval()

    def generate(input_ids: Any, attention_mask: Any) -> Any:
        beams = {"num_beams": BEAMS, "num_return_sequences": BEAMS, "pad_token_id": 50256}
        sequences = model.generate(
            input_ids.long(), attention_mask=attention_mask.long(), max_new_tokens=NEW_TOKENS, **beams
        )
        assert sequences.shape[1] == input_ids.shape[1] + NEW_TOKENS, "it stopped early"
        return sequences

    return generate


def resnet(dtype: torch.dtype) -> Callable[..., Any]:
    exact = dtype == torch.float32 and not torch.backends.cudnn.allow_tf32
    layout = torch.contiguous_format if exact else torch.channels_last
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model = model.to("cuda", dtype, memory_format=layout).eval()
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).cuda()

    def classify(image: Any) -> Any:
        pixels = ((image / 255 - mean) / spread).to(dtype).permute(0, 3, 1, 2)
        logits = model(pixels.contiguous(memory_format=layout)).logits
        return logits, logits.softmax(-1).topk(5)

    return classify


def minilm(dtype: torch.dtype) -> Callable[..., Any]:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, intermediate_size=1536, attn_implementation="sdpa"
    )
    model = transformers.BertModel(config).to("cuda", dtype).eval()

    def encode(attention_mask: Any, **ids: Any) -> Any:
        # A mask that is already 4-D is used as it is, with no look at it from the host.
        return model(attention_mask=attention_mask[:, None, None, :].bool(), return_dict=False, **ids)

    return encode


MODELS = {"distilgpt2_beam": gpt2, "resnet50": resnet, "minilm": minilm}


def build(name: str, precision: str) -> Callable[..., Any]:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    return MODELS[name](getattr(torch, precision, torch.float32))
