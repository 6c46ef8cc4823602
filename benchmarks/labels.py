"""What exact labels cost beside the processor's own call, which gives none."""

from contextlib import suppress
from functools import partial
from typing import Any

import footage
from timing import header, race, row
from transformers import AutoProcessor

import mediakit as mk


def chat(rounds: int) -> None:
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    image = {"type": "image", "image": mk.read_image(footage.photo(1024, 768, tiled=True))}
    header("chat", "encode_chat, ms", "processor", "ratio", "ms for each reply")
    for images, replies in ((1, 1), (1, 10), (3, 10), (0, 1), (0, 10), (0, 100), (0, 1000)):
        messages: list[dict[str, Any]] = []
        for number in range(replies):
            question = [image] * (number < images) + [{"type": "text", "text": f"What is in part {number} of it?"}]
            answer = [{"type": "text", "text": "A red motorcycle stands in a workshop, beside a shelf of tools."}]
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        ours = partial(mk.encode_chat, messages, processor)
        theirs = partial(processor.apply_chat_template, messages, tokenize=True, return_dict=True, return_tensors="pt")
        assert ours()["input_ids"].equal(theirs()["input_ids"][0])
        mine, plain = race({"ours": ours, "theirs": theirs}, 2 * rounds).values()
        each = "" if images else f"{mine / replies:.2f}"
        row(f"images: {images}, replies: {replies}", f"{mine:.1f}", f"{plain:.1f}", f"{mine / plain:.2f}", each)

    huge = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "And so on. " * 200_000}]

    def dropped() -> None:
        with suppress(mk.Filtered):
            mk.encode_chat(huge, processor, max_length=8192)

    header("over max_length=8192", "ms until it is dropped")
    row("a reply of 2.2 MB", f"{race({'ours': dropped}, rounds)['ours']:.0f}")
