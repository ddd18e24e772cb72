"""Draws the compiles and tunings of one report as a picture, with a row for each thread.

    python docs/make_timeline.py first/report.json > docs/timeline.svg

The README's picture shows the service of docs/stalls.md, with requests that came 1.5 s apart.
"""

import sys
from html import escape

from autopatch.reports.reader import read

WIDTH = 860
LEFT = 170  # room for the threads' names
ROW = 30
WORK, WAIT = "#c2410c", "#9ca3af"


def text(x, y, words, colour="#1f2937", anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(left, right, y, colour, words):
    """The words are left out if they do not fit."""
    yield f'<rect x="{left:.1f}" y="{y}" width="{max(right - left, 1):.1f}" height="22" rx="3" fill="{colour}"/>'
    if 6 * len(words) < right - left:
        yield text(left + 6, y + 15, words, "white" if colour == WORK else "#111827")


def draw(events):
    def x_of(moment):
        return LEFT + (moment - first) / (last - first) * (WIDTH - LEFT - 20)

    first = min(event["start"] - event["waited"] for event in events)
    last = max(event["start"] + event["seconds"] for event in events)
    threads = list(dict.fromkeys((event["thread"], event["thread_id"]) for event in events))
    bottom = 12 + ROW * len(threads)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" style="font: 12px sans-serif">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    for second in range(0, int(last - first) + 1, max(1, round((last - first) / 40) * 5)):
        yield f'<path d="M{x_of(first + second):.0f} 6V{bottom}" stroke="#e5e7eb"/>'
        yield text(x_of(first + second), bottom + 18, f"{second} s", anchor="middle")
    for row, (name, _) in enumerate(threads):
        yield text(LEFT - 12, 27 + ROW * row, name, anchor="end")
    for event in events:
        y = 12 + ROW * threads.index((event["thread"], event["thread_id"]))
        start = x_of(event["start"])
        if event["waited"] > 0.1:
            yield from bar(x_of(event["start"] - event["waited"]), start, y, WAIT, "waits for that compile")
        if event["seconds"]:
            words = f"{event['kind']} ({event['cause'].removeprefix('GLOBAL_STATE ').strip()})"
            yield from bar(start, x_of(event["start"] + event["seconds"]), y, WORK, words)
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(read(sys.argv[1])["events"]), sep="\n")
