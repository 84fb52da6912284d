"""Turns the output of `hubtool convert --json` or `publish --json` into Markdown for $GITHUB_STEP_SUMMARY."""

import html
import json
import sys


def main() -> None:
    result = json.load(sys.stdin)
    report = result["verification"]
    if "destination" in result:
        title, outcome = result["destination"], f"{'Published' if result['changed'] else 'Already'} at {result['url']}"
    else:
        title, outcome = result["name"], f"{len(result['files'])} files, {result['size'] / 1e6:.1f} MB"
    print(f"### <code>{html.escape(title)}</code>\n")
    print(f"{outcome}, verified at the level `{report['level']}`.\n")
    print("| Comparison | Error | Tolerance |\n|---|---|---|")
    for measure in report["measures"]:
        print(f"| {measure['name']} | {measure['error']:.1e} | {measure['tolerance']:g} |")
    if report["delta_kept"] is not None:
        print(f"\nRounding keeps {report['delta_kept']:.1%} of the adapter's change.")
    for warning in result["warnings"]:
        print(f"\n<pre>{html.escape(warning)}</pre>")


if __name__ == "__main__":
    main()
