"""Writes the saved measurements to docs/results.md, with plots, and the projections to docs/memory.md."""

import re
import statistics
from pathlib import Path

from benchmarks import checks, fit, host, lanes, plots, projection, saved, scale, streaming, unequal
from wrapper.costs import ASSUMED, EXCHANGES, SCHEDULES


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def fraction(result):
    if result is None or "error" in result:
        return "not run" if result is None else "cannot run"
    low, _, high = statistics.quantiles(result["fractions"], method="inclusive")
    return f"**{statistics.median(result['fractions']):.2f}** ({low:.2f}-{high:.2f})"


def speed_table(results):
    names = [name for name in dict.fromkeys(name for case in results.values() for name in case) if name != "stock"]
    rows = []
    for case, items in results.items():
        rounds, seconds = len(items["dit-wrapper"]["fractions"]), f"{items['stock']['seconds']:.2f}"
        rows.append([case, rounds, seconds, *(fraction(items.get(name)) for name in names)])
    distances = [f"{max(items.get(name, {}).get('distance', 0) for items in results.values()):.0e}" for name in names]
    rows.append(["Largest distance from stock", "", "", *distances])
    failures = [(name, item["error"]) for items in results.values() for name, item in items.items() if "error" in item]
    causes = {(name, re.split(r"\.\s|\n", error.partition(": ")[2])[0].rstrip(".")) for name, error in failures}
    reasons = sorted(f"- {name} cannot run: {cause}." for name, cause in causes)
    return "\n\n".join([table(["Case", "Rounds", "Stock, s", *names], rows), "\n".join(reasons)]).strip()


def _host_section():
    def cell(results, name):
        return "cannot run" if "error" in results[name] else f"{host.ratio(results, name):.2f}"

    families = saved.read("host")
    names = [f"{layout}, {way}" for layout in host.RINGS for way in (*SCHEDULES, "diffusers")] + ["Ulysses 8, lanes"]
    rows = [["Stock, ms", *(f"{statistics.median(items['stock']['milliseconds']):.1f}" for items in families.values())]]
    rows += [[name, *(cell(results, name) for results in families.values())] for name in names]
    for label, name in (("uncompiled", "Ulysses 8, packed"), ("compiled blocks", "compiled Ulysses 8, packed")):
        added = [f"{host.added_milliseconds(results, name):.1f}" for results in families.values()]
        rows.append([f"Ulysses 8, packed: ms added to stock, {label}", *added])
    legend = "The time that one of eight ranks spends issuing a forward, over the stock model's. Lower is better."
    return "Host time", legend, table(["", *families], rows)


def _checks_section():
    def share(milliseconds, cards):
        return (
            f"{milliseconds / 1000 / (checks.STEPS * projection.seconds('FLUX.1', cards, ASSUMED['H100, NVLink'])):.1%}"
        )

    counts = (1, *projection.CARDS)
    rows = [[name, f"{ms:.0f}", *(share(ms, cards) for cards in counts)] for name, ms in saved.read("checks").items()]
    legend = (
        "The host time of the checks in one FLUX call, and its share of the call's **projected** time on H100s with "
        "NVLink, without the text encoders and the VAE."
    )
    return "Checks", legend, table(["", "ms", *(f"Cards: {cards}" for cards in counts)], rows)


def _serving_section():
    found, sheet = saved.read("serving"), saved.read("sheet")
    low, high = found["quartiles"]
    rows = [
        ["The pool adds to a call with a 1024 px picture", f"{found['picture ms']:.0f} ms"],
        ["A video's transfer, over the time to encode it", f"{found['video']:.1%}"],
        ["The same, into memory that the virtual machine must first get back", f"{found['video, cold']:.0%}"],
        ["The server's throughput, over a plain loop's", f"{found['throughput']:.2f} ({low:.2f}-{high:.2f})"],
        ["A million rows, read and fingerprinted", f"{sheet['seconds']:.1f} s, {sheet['GB']:.2f} GB"],
    ]
    return "The pool, the server and the command", table(["Measure", "Result"], rows)


def _projection_sections():
    def cell(name, cards, hardware):
        link, speed, divided = hardware.link, hardware.speeds[0], projection.cost(name, cards)
        exchange = divided.exchange(link, speed)
        is_host_bound = divided.issuing_seconds(link, exchange) > divided.card_seconds(link, speed, exchange)
        speed_up = projection.seconds(name, 1, hardware) / divided.seconds(link, speed)
        return f"{speed_up:.1f}x, {exchange}" + ", host" * is_host_bound

    rows = [
        [name, title, f"{1000 * projection.seconds(name, 1, hardware):,.0f}"]
        + [cell(name, cards, hardware) if cards < 8 or "NVLink" in title else "-" for cards in projection.CARDS]
        for name in scale.MODELS
        for title, hardware in ASSUMED.items()
    ]
    legend = (
        "**A projection, not a measurement.** The speed-up of one unguided forward under Ulysses, with all weights on "
        'the card, and the exchange that it would get. "host" marks where Python, and not the card, would set the '
        "pace. A guided step on twice as many cards gains twice as much."
    )
    header = ["Model", "Cards", "One card, ms", *(f"{cards} cards" for cards in projection.CARDS)]
    yield "Projection for GPUs", legend, table(header, rows)

    rows = []
    for title, (*run, seconds) in projection.PUBLISHED.items():
        projected = projection.for_a_peer(*run)
        rows.append([title, f"{1000 * seconds:.0f} ms", f"{1000 * projected:.0f} ms", f"{projected / seconds:.2f}"])
    for title, load in filter(lambda item: item[1], lanes.LOADS.items()):
        for exchange, measured in saved.read("lanes")[title].items():
            projected = projection.on_a_shaped_link(load, exchange)
            cells = f"{1 / measured:.2f} of ideal", f"{1 / projected:.2f}", f"{measured / projected:.2f}"
            rows.append([f"Here: {title.lower()}, {exchange}", *cells])
    yield "The projection against measurements", table(["One forward", "Measured", "Projected", "Ratio"], rows)


def _lanes_section():
    rows = [[title, *(f"{item[name]:.2f}" for name in EXCHANGES)] for title, item in saved.read("lanes").items()]
    return "Each exchange", table(["FLUX in real proportions, on two ranks", *EXCHANGES], rows)


def _requests_section():
    rows = [[name, fraction(result)] for name, result in saved.read("requests").items()]
    header = ["4 prompts x 4 seeds", "Results an hour, over one rank's"]
    return "Whole requests", table(header, rows), "![The stages of a result, for each of the three](stages.png)"


def _unequal_section():
    names = ["the slow rank alone", *unequal.SHARES]
    rows = [
        [family, " : ".join(map(str, item["shares"])), *(fraction(item[name]) for name in names)]
        for family, item in saved.read("unequal").items()
    ]
    legend = "Speed over that of the fast rank alone. The limit is 1 more than the slow rank's."
    return "A partner at half speed", legend, table(["", "Shares", *(name.capitalize() for name in names)], rows)


def _placement_sections():
    columns = {
        "of the limit": "Peak over the limit",
        "planned": "Planned over measured peak",
        "copies": "Copies on the host",
    }
    rows = [
        [case, item["placement"], *(f"{item[key]:.2f}" for key in columns), f"{item['distance']:.0e}"]
        for case, item in saved.read("placement").items()
    ]
    yield "Placement", table(["Model, ranks, limit over weights", "Placement", *columns.values(), "Distance"], rows)
    rows = [[case, *(f"{item[key]:.2f}" for key in ("held", "planned"))] for case, item in saved.read("files").items()]
    yield "Quantised files", table(["File, ranks", "Held on the host, over its size", "`plan`'s, over that"], rows)
    found = saved.read("streaming")
    measures = {
        "Bytes that reach a card in a step, over the weights": lambda item: f"{item['bytes']:.2f}",
        "The part of those that is page-locked": lambda item: f"{item['locked']:.2f}",
        "Speed over all resident": lambda item: fraction(item[streaming.STREAMED]),
        "The same for diffusers' group offloading, with streams": lambda item: fraction(item[streaming.OFFLOADED]),
        "A whole request's projected time, over its measured one": lambda item: f"{item['projected']:.2f}",
        "Distance": lambda item: f"{item['distance']:.0e}",
    }
    rows = [[title, *map(cell, found.values())] for title, cell in measures.items()]
    yield "Streaming", "**On two simulated cards**, with a limit of 0.6 of the weights.", table(["", *found], rows)


def _video_sections():
    found = saved.read("video")
    rows = [
        [name, item["placement"], f"{item['ms']:.1f}", f"{item['share']:.2%}", fraction(item)]
        for name, item in found["previews"].items()
    ]
    header = [
        "Three in a call of four steps",
        "Placement",
        "ms each",
        "Their share of the call",
        "Its time, over one with none",
    ]
    yield "Previews", table(header, rows)
    rows = [[count, f"{item['command']:,.0f}", f"{item['rank']:,.0f}"] for count, item in found["windows"].items()]
    yield "Windows", table(["Windows", "Peak MB of the command", "Of a rank"], rows)
    rows = [
        [
            turns,
            *(f"{item[half] / 1e9:.1f}" for half in ("decoding", "encoding")),
            f"{item['flops'] / found['turns']['1']['flops']:.2f}",
            f"{item['distance']:.0e}",
        ]
        for turns, item in found["turns"].items()
    ]
    header = ["Turns", "GB to decode", "GB to encode", "Decoding's work, over stock", "Distance"]
    yield "A VAE in turns", "**Counted**, for Wan's 81 frames of 720p on one rank.", table(header, rows)


def _scale_sections():
    def by_ranks(cell):
        rows = [[name, *(cell(counts, n) for n in scale.RANK_COUNTS)] for name, counts in saved.read("scale").items()]
        return table(["Ranks", *scale.RANK_COUNTS], rows)

    def work(counts, ranks):
        return f"{ranks * counts[str(ranks)]['flops'] / counts['1']['flops']:.3f}"

    def traffic(counts, ranks):
        guided = counts[str(ranks // 2)]["sent"] + counts["1"]["output"]
        return f"{counts[str(ranks)]['sent'] / 1e6:,.0f} / {guided / 1e6:,.0f}"

    yield "Work at full size", "The rank count times the busiest rank's FLOPs, over the stock model's.", by_ranks(work)
    legend = "MB sent per rank and step in bf16: unguided (Ulysses) / guided (CFG x Ulysses)."
    yield "Traffic at full size", legend, by_ranks(traffic)


def _shares_section():
    rows = [[name, f"{share:.3f}"] for name, share in saved.read("shares").items()]
    return "Work in the further models", table(["Model", "The busiest of 8 ranks, over an equal share"], rows)


def _memory_sections():
    peaks = saved.read("activations")
    rows = [[name, f"{size:.0f}", f"{size / peaks['stock']:.2f}"] for name, size in peaks.items()]
    yield "Activations", table(["57 blocks on two ranks, collector off", "Peak MB", "Over stock"], rows)
    rows = [[case, f"{a:.0f}", f"{b:.0f}", f"{b / a:.1f}"] for case, (a, b) in saved.read("memory").items()]
    yield "Attention's memory", table(["Peak MB of one block", "2,176 tokens", "21,760 tokens", "Ratio"], rows)
    rows = [
        [case, fraction(item), f"{item['megabytes'][1] / item['megabytes'][0]:.2f}", f"{item['distance']:.0e}"]
        for case, item in saved.read("vae").items()
    ]
    yield "Parallel VAE", table(["Decode on two ranks", "Speed", "Peak memory over stock", "Distance"], rows)
    weights, peak, error = saved.read("loading").values()
    yield (
        "Loading",
        f"Of four ranks that load {weights:,.0f} MB of weights and make one call, the busiest takes {peak:,.0f} MB "
        f"of its own. That is **{peak / weights:.2f}** of the weights. The distance from stock is {error:.0e}.",
    )


def _unet_section():
    def over_ideal(mode):
        pairs = zip(links["loopback"][mode]["fractions"], ideal["fractions"], strict=True)
        return fraction({"fractions": [own / best for own, best in pairs]})

    links = saved.read("unet")
    ideal = links["loopback"]["ideal bands"]
    rows = [
        [
            f"`{mode}`",
            over_ideal(mode),
            *(fraction(links[link][mode]) for link in saved.LINKS),
            f"{item['distance']:.0e}",
        ]
        for mode, item in links["slow"].items()
    ]
    rows.append(["ideal bands, which send nothing", "-", fraction(ideal), "-", "-"])
    header = ["Two ranks", "Loopback, over ideal bands", *saved.LINKS.values(), "Distance from stock"]
    return "UNet", table(header, rows)


def _cache_section():
    def cell(item):
        return f"{item['speed-up']:.2f}x, {item['psnr']:.1f} dB" if item else "-"

    results, rows = saved.read("caches"), []
    for series in (series for series in results if not series.startswith("cache-dit")):
        for setting, ours in results[series].items():
            theirs = results.get(f"cache-dit {series}", {}).get(setting)
            same = theirs and sum(a == b for a, b in zip(ours["skipped"], theirs["skipped"], strict=True))
            rows.append(
                [series, setting, cell(ours), cell(theirs), f"{same} of {len(ours['skipped'])}" if theirs else "-"]
            )
    header = ["Cache", "Setting", "dit-wrapper", "cache-dit", "Calls that skip the same steps"]
    picture = "![PSNR against speed-up for each cache](caches.png)"
    return "Caches", "These figures come from the tiny trained model, at 50 steps.", picture, table(header, rows)


def main():
    sections = [
        (
            "Results",
            "Written by `make bench`, on CPU ranks. [benchmarks.md](benchmarks.md) gives the method and the machine.\n"
            "Speeds are fractions of the limit: the median over the rounds, and the quartiles.",
            "![Fraction of the limit for each case and library](speed.png)",
        ),
        *((title, speed_table(saved.read(link))) for link, title in saved.SPEEDS.items()),
        _lanes_section(),
        _unequal_section(),
        _requests_section(),
        _host_section(),
        *_projection_sections(),
        _checks_section(),
        _serving_section(),
        *_scale_sections(),
        _shares_section(),
        *_placement_sections(),
        *_memory_sections(),
        *_video_sections(),
        _unet_section(),
        _cache_section(),
    ]
    Path("docs/results.md").write_text("\n\n".join("## " + "\n\n".join(parts) for parts in sections)[1:] + "\n")
    plots.speed("docs/speed.png")
    plots.stages("docs/stages.png")
    plots.caches("docs/caches.png")

    _write_projections(Path("docs/memory.md"))


def _write_projections(page):
    def times(cell):
        return f"{cell['seconds']:,.1f} s, {cell['fraction']:.2f}"

    fits, text = saved.read("fit").items(), page.read_text()
    placements = [
        [name, f"{cells['host'] / 1e9:.0f}", *(cells[machine]["placement"] for machine in fit.MACHINES)]
        for name, cells in fits
    ]
    seconds = [
        [
            name,
            cells["steps"],
            f"{cells['2 x 24 GB']['offloaded']:,.1f} s",
            *(times(cells[key]) for key in fit.MACHINES),
        ]
        for name, cells in fits
    ]
    for start, rows in ((["Model", "Host, GB"], placements), (["Model", "Steps", "Stock, on one 4090"], seconds)):
        pattern = rf"\| Model \| {start[1]} .*?\n\n"
        text = re.sub(pattern, f"{table([*start, *fit.MACHINES], rows)}\n\n", text, flags=re.DOTALL)
    page.write_text(text)


if __name__ == "__main__":
    main()
