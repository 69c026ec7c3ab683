"""A Gradio app for several users: python examples/app.py MODEL [LORA ...]. It needs `pip install gradio`."""

import asyncio
import sys
from pathlib import Path

import gradio as gr
import torch

import wrapper


def build(pool: wrapper.Pool, loras: list[str], **settings: object) -> gr.Blocks:
    async def draw(prompt: str, lora: str, scale: float, seed: int, progress: gr.Progress = gr.Progress()):  # noqa: B008
        loop, news = asyncio.get_running_loop(), asyncio.Queue()

        def tell(kind: str, value: object = None) -> None:
            loop.call_soon_threadsafe(news.put_nowait, (kind, value))

        call = pool.submit(
            prompt,
            lora=[] if lora == "none" else loras[int(lora)],  # A client names no path.
            lora_scale=scale,
            generator=torch.Generator().manual_seed(seed),
            on_progress=lambda done, total: tell("step", (done, total)),
            on_preview=lambda output: tell("preview", output.images[0]),
            **settings,
        )
        call.add_done_callback(lambda _: tell("end"))
        try:
            while (item := await news.get())[0] != "end":
                if item[0] == "step":
                    progress(item[1])
                yield item[1] if item[0] == "preview" else gr.skip()  # Gradio can stop it only at a yield.
            yield call.result().images[0]
        finally:
            call.cancel()

    with gr.Blocks(analytics_enabled=False) as app:
        names = [("None", "none"), *((Path(lora).stem, str(place)) for place, lora in enumerate(loras))]
        inputs = [
            gr.Textbox(label="Prompt"),
            gr.Dropdown(names, value="none", label="LoRA"),
            gr.Slider(0, 2, value=1, label="Its scale"),
            gr.Number(0, precision=0, label="Seed"),
        ]
        start, stop, picture = gr.Button("Draw", variant="primary"), gr.Button("Stop"), gr.Image(format="png")
        drawing = start.click(draw, inputs, picture, concurrency_limit=None)  # The pool has a queue of its own.
        stop.click(None, cancels=drawing)
    return app


if __name__ == "__main__":
    with wrapper.Pool(sys.argv[1]) as pool:
        build(pool, sys.argv[2:]).launch()
