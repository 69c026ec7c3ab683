"""`dit-wrapper verify`: the user's checkpoint and settings on one rank and in parallel."""

from ..engine.request import Request
from ..engine.starting import start_engine
from ..errors import UsageError
from ..results.folder import Folder
from ..results.result import encode
from ..results.stages import in_words
from ..screen import announce, say
from .options import Options

_ALWAYS_ALLOWED = 1e-5
_MARGIN = 3  # over the distance that other rounding causes, which itself varies from run to run


def run(options: Options, requests: list[Request], notices: list[str]) -> None:
    folder, dtype = Folder(options.batch.output_directory), options.config.dtype
    with start_engine(options.config) as engine:
        if len(requests) > 1:
            raise UsageError(f"verify takes one prompt, not {len(requests)}.")
        (request,) = requests
        if request.settings.has_windows:
            raise UsageError("verify compares one call. Leave out --windows, --window_prompts and --continue_video.")
        notices += [*engine.check(requests), *engine.choose_layout(request, 1, must_divide=True)]
        announce(engine.layout_in_words, notices)
        with engine.advising():
            engine.load(request, divide=False)
            found = engine.compare(request)
        alone, divided, allowed = found.alone, found.divided, max(_ALWAYS_ALLOWED, _MARGIN * found.rounding)
        say(
            f"Distance: {found.distance:.1e} (relative L2; {dtype} explains up to {allowed:.1e})\n"
            f"Speed-up: {alone.seconds / divided.seconds:.2f} "
            f"({alone.seconds:.2f} s on one rank, {divided.seconds:.2f} s in parallel)\n"
            f"  On one rank: {in_words(alone.stages)}\n  In parallel: {in_words(divided.stages)}\n"
            f"Peak memory of a rank: {alone.peak_bytes / 1e9:.2f} GB alone, "
            f"{divided.peak_bytes / 1e9:.2f} GB in parallel"
        )
        record = found.panels.record(request.prompt, request.negative_prompt, request.seed)
        path = folder.write_new("verify", *encode(found.panels, record))
        say(f"{path} shows one rank's result, the parallel one, and their difference, brightened.")
        if cache := found.cache:
            path = folder.write_new("verify-cache", *encode(cache.panels, record))
            say(
                f"The cache was on in both. Against no cache: PSNR {cache.psnr:.1f} dB, speed-up {cache.speed_up:.2f}, "
                f"with blocks skipped in {found.skipped_steps[0]} of {found.skipped_steps[1]} forwards.\n"
                f"{path} shows the result without it, and with it."
            )
        if attention := found.attention:
            path = folder.write_new("verify-attention", *encode(attention.panels, record))
            say(
                f"Attention was exact in both. With {options.config.attention_backend}: PSNR {attention.psnr:.1f} dB, "
                f"speed-up {attention.speed_up:.2f}.\n{path} shows the result without it, and with it."
            )
        if options.config.quantize:
            exact = engine.compare_unquantised(request, found.pixels)
            say(
                f"The weights were quantised in both. Against {dtype}: distance {exact.distance:.1e}, "
                f"PSNR {exact.psnr:.1f} dB."
            )
        if found.distance > allowed:
            raise UsageError(
                f"The results differ by more than {dtype} explains. "
                "--use_fp8_comms and --unet_mode may do that. Without them it is a fault: please report it."
            )
