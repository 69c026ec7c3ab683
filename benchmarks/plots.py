"""The report's plots. matplotlib is imported only when one is drawn."""

import statistics

from benchmarks import saved
from benchmarks.contenders import CONTENDERS


def speed(path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(len(saved.SPEEDS), figsize=(12, 10), layout="constrained")
    names = [name for name in CONTENDERS if name != "stock"]
    for axis, (link, title) in zip(axes, saved.SPEEDS.items(), strict=True):
        results = saved.read(link)
        for index, name in enumerate(names):
            heights = [statistics.median(items.get(name, {}).get("fractions", [0])) for items in results.values()]
            places = [case + (index - len(names) / 2 + 0.5) * 0.14 for case in range(len(results))]
            axis.bar(places, heights, 0.14, label=name)
        axis.set_xticks(range(len(results)), [case.replace(" ", "\n", 1) for case in results], fontsize=8)
        axis.set(title=f"{title}, two CPU ranks", ylabel="fraction of the limit", ylim=(0, 1.1))
        axis.axhline(1, color="grey", linewidth=0.5)
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)


def caches(path):
    from matplotlib import pyplot

    figure, axis = pyplot.subplots(figsize=(9, 5), layout="constrained")
    colours = {}
    for series, results in saved.read("caches").items():
        if len(results) > 1:
            colour = colours.setdefault(series.removeprefix("cache-dit "), f"C{len(colours)}")
            points = [[item[key] for item in results.values()] for key in ("speed-up", "psnr")]
            axis.plot(*points, "x--" if series.startswith("cache-dit") else "o-", color=colour, label=series)
    axis.set(title="The tiny trained model, 50 steps", xlabel="speed-up", ylabel="PSNR against all steps, dB")
    axis.axhline(30, color="grey", linewidth=0.5)
    axis.axvline(2, color="grey", linewidth=0.5)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=90)


def stages(path):
    from matplotlib import pyplot

    figure, axis = pyplot.subplots(figsize=(9, 3), layout="constrained")
    results = saved.read("requests")
    ends = [0.0] * len(results)
    for stage in ("text", "denoising", "decoding", "file"):
        widths = [statistics.median(item[stage] for item in result["stages"]) for result in results.values()]
        axis.barh(list(results), widths, left=ends, label=stage)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    between = [statistics.median(result["seconds"]) / 16 for result in results.values()]
    axis.plot(between, list(results), "kD", label="from one result to the next")
    axis.set(title="The stages of one result, on two CPU cores", xlabel="seconds")
    axis.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=90)
