"""Video chats for Qwen2.5-VL from a file to a batch, beside qwen-vl-utils with the processor."""

import json
import os
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import footage
import transformers as hf
from timing import as_ratio, header, race, row

import mediakit as mk

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|video_pad|><|vision_end|>' }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)
READERS, BATCH = ("decord", "torchcodec"), 2


def qwen_processor() -> Any:
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    videos = hf.Qwen2VLVideoProcessor(cap_pixels_per_frame=False)
    return hf.Qwen2_5_VLProcessor(hf.Qwen2VLImageProcessor(), tokenizer, videos, chat_template=TEMPLATE)


def theirs(chats: list[Any], processor: Any, reader: str) -> Any:
    import decord
    from qwen_vl_utils import vision_process

    one_thread = partial(decord.VideoReader, num_threads=1)
    with (
        patch.object(vision_process, "get_video_reader_backend", lambda: reader),
        patch("decord.VideoReader", one_thread),
    ):
        _, videos, options = vision_process.process_vision_info(chats, True, True)
    frames, told = map(list, zip(*videos, strict=True))
    text = processor.apply_chat_template(chats, tokenize=False)
    options |= {"do_resize": False, "padding": True, "return_tensors": "pt"}
    return processor(text=text, videos=frames, video_metadata=told, **options)


def qwen(rounds: int) -> None:
    os.environ["TORCHCODEC_NUM_THREADS"] = "1"
    processor = qwen_processor()
    header("video", "max_pixels", "frames", "mediakit, ms", *(f"utils with {name}" for name in READERS), "speed-up")
    cases = ("596x336", None), ("1280x720", None), ("1280x720", 360 * 420)
    for source, (size, most) in product(footage.SOURCES, cases):
        path = footage.video(source, size, 20)
        video = {"type": "video", "video": str(path)} | ({"max_pixels": most} if most else {})
        chat = [
            {"role": "user", "content": [video, {"type": "text", "text": "What happens?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "Something moves."}]},
        ]
        with tempfile.TemporaryDirectory() as folder:
            (records := Path(folder, "chats.jsonl")).write_text(f"{json.dumps({'messages': chat})}\n" * BATCH)
            ds = mk.from_chats(records).map(mk.Chat(processor, pixels=mk.PixelBudget()))
            runners = {"ours": partial(list, mk.Loader(ds, batch_size=BATCH, workers=0))}
            peers = {name: partial(theirs, [chat] * BATCH, processor, name) for name in READERS}
            (ours,), expected = runners["ours"](), peers["decord"]()
            assert all(ours[name].equal(expected[name]) for name in ("input_ids", "video_grid_thw"))
            pairs, height, width = ours["video_grid_thw"][0].tolist()
            del ours, expected
            own, *others = race({**runners, **peers}, max(rounds // 2, 1)).values()
        times = (f"{ms / BATCH:.0f}" for ms in (own, *others))
        row(
            path.stem,
            most or "default",
            f"{2 * pairs} of {14 * width}×{14 * height}",
            *times,
            as_ratio(min(others) / own),
        )
