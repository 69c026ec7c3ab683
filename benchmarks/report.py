"""Writes the saved measurements to docs/results.md, with a plot."""

import statistics
from pathlib import Path

from benchmarks import saved
from benchmarks.scale import RANK_COUNTS

LINKS = {"loopback": "Loopback", "slow": "1 Gbit/s"}


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def speed_table(results):
    names = [name for name in dict.fromkeys(name for case in results.values() for name in case) if name != "stock"]

    def cell(result):
        if result is None or "error" in result:
            return "not run" if result is None else "cannot run"
        low, _, high = statistics.quantiles(result["fractions"], method="inclusive")
        return f"**{statistics.median(result['fractions']):.2f}** ({low:.2f}-{high:.2f})"

    rows = [
        [
            case,
            len(items["stock"]["fractions"]),
            f"{items['stock']['seconds']:.2f}",
            *(cell(items.get(name)) for name in names),
        ]
        for case, items in results.items()
    ]
    distances = [f"{max(items.get(name, {}).get('distance', 0) for items in results.values()):.0e}" for name in names]
    reasons = {
        f"- {name}: `{item['error'][:100]}`"
        for items in results.values()
        for name, item in items.items()
        if "error" in item
    }
    rows.append(["Largest distance from stock", "", "", *distances])
    return "\n\n".join([table(["Case", "Rounds", "Stock, s", *names], rows), "\n".join(sorted(reasons))]).strip()


def plot(path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(len(LINKS), figsize=(12, 7), layout="constrained")
    for axis, (link, title) in zip(axes, LINKS.items(), strict=True):
        results = saved.read(link)
        names = [name for name in next(iter(results.values())) if name != "stock"]
        for index, name in enumerate(names):
            heights = [statistics.median(items.get(name, {}).get("fractions", [0])) for items in results.values()]
            axis.bar(
                [case + (index - len(names) / 2 + 0.5) * 0.14 for case in range(len(results))],
                heights,
                0.14,
                label=name,
            )
        axis.set_xticks(range(len(results)), [case.replace(" ", "\n", 1) for case in results], fontsize=8)
        axis.set(title=f"{title}, two CPU ranks", ylabel="fraction of the limit", ylim=(0, 1.1))
        axis.axhline(1, color="grey", linewidth=0.5)
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=90)


def main():
    scale, memory = saved.read("scale"), saved.read("memory")

    def traffic(counts, ranks):
        guided = counts[str(ranks // 2)]["sent"] + counts["1"]["output"]
        return f"{counts[str(ranks)]['sent'] / 1e6:,.0f} / {guided / 1e6:,.0f}"

    sections = {
        "Results": "Written by `make bench`. [benchmarks.md](benchmarks.md) gives the method and the machine.\n\n"
        "![Fraction of the limit for each case and library](speed.png)\n\n"
        "Speeds are fractions of the limit: the median over the rounds, and the quartiles.",
        **{title: speed_table(saved.read(link)) for link, title in LINKS.items()},
        "Work at full size": "The rank count times the busiest rank's FLOPs, over the stock model's, under Ulysses.\n\n"
        + table(
            ["Ranks", *RANK_COUNTS],
            [
                [name, *(f"{n * counts[str(n)]['flops'] / counts['1']['flops']:.3f}" for n in RANK_COUNTS)]
                for name, counts in scale.items()
            ],
        ),
        "Traffic at full size": "MB sent per rank and step in bf16: unguided (Ulysses) / guided (CFG x Ulysses).\n\n"
        + table(
            ["Ranks", *RANK_COUNTS],
            [[name, *(traffic(counts, n) for n in RANK_COUNTS)] for name, counts in scale.items()],
        ),
        "Memory": table(
            ["Peak MB of one block on one rank", "2,176 tokens", "21,760 tokens", "Ratio"],
            [[case, f"{short:.0f}", f"{long:.0f}", f"{long / short:.1f}"] for case, (short, long) in memory.items()],
        ),
    }
    text = "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items())
    Path("docs/results.md").write_text(text[1:] + "\n")
    plot("docs/speed.png")


if __name__ == "__main__":
    main()
