"""Turns the output of `hubtool convert --json` into Markdown for $GITHUB_STEP_SUMMARY."""

import html
import json
import sys


def main() -> None:
    result = json.load(sys.stdin)
    report = result["verification"]
    print(f"### <code>{html.escape(result['name'])}</code>\n")
    print(f"{len(result['files'])} files, {result['size'] / 1e6:.1f} MB, verified at the level `{report['level']}`.\n")
    print("| Comparison | Error | Tolerance |\n|---|---|---|")
    for measure in report["measures"]:
        print(f"| {measure['name']} | {measure['error']:.1e} | {measure['tolerance']:g} |")
    if report["delta_lost"] is not None:
        print(f"\nRounding lost {report['delta_lost']:.1%} of the adapter's delta.")
    for warning in result["warnings"]:
        print(f"\n<pre>{html.escape(warning)}</pre>")


if __name__ == "__main__":
    main()
