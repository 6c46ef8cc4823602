"""Real tokenizers and processors, and templates written for these tests."""

import json
from copy import deepcopy
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerFast

CALLS = "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3 = (
    "<|begin|>{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}" + CALLS + ""
    "{{ '<|eom|>' if m.tool_calls else '<|eot|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
)
INST = (
    "<s>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}</s>"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}<<{{ m.role }}>>{{ m.content }}<</>>{% endif %}{% endfor %}"
)
NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}").replace(
    "assistant\n", "assistant {{ messages | length + 1 }}\n"
)
REASONING = CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
# As Mistral's does, it puts the system text in the last user turn.
MOVING_SYSTEM = (
    "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content if m is sameas last and messages[0].role == 'system' else '' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
CONTROLS = ["<|im_start|>", "<|im_end|>", "<|begin|>", "<|head|>", "<|body|>", "<|eot|>", "<|eom|>", "<s>", "</s>"]


@cache
def smolvlm():
    return AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")


@cache
def smollm():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@cache
def t5():
    return AutoTokenizer.from_pretrained("google-t5/t5-small")


@cache
def metaspace():
    """SentencePiece as Llama and Mistral use it: spaces are letters, the first gets one, and bytes fill the gaps."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    words = ["the cat sat on the mat\n\nUser: Hello  there", "assistant user system [INST] [/INST] Yes. No."]
    backend.train_from_iterator(words * 9, trainers.BpeTrainer(vocab_size=90, show_progress=False))
    model = json.loads(backend.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    backend.model = models.BPE(vocab, list(map(tuple, model["merges"])), byte_fallback=True)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@cache
def with_template(make, template):
    tokenizer = deepcopy(make())
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def turns(*texts, system=None):
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *chat] if system else chat


def learned(encoded, processor):
    """The text of each run of supervised tokens."""
    runs, previous = [], -100
    for token, label in zip(encoded["input_ids"].tolist(), encoded["labels"].tolist(), strict=True):
        assert label in (-100, token)
        if label != -100:
            runs += [[]] * (previous == -100)
            runs[-1].append(token)
        previous = label
    return [processor.decode(run, clean_up_tokenization_spaces=False) for run in runs]
