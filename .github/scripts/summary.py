"""Turns the output of `hubtool convert --json` or `publish --json` into Markdown for $GITHUB_STEP_SUMMARY."""

import html
import json
import sys


def print_release(result: dict) -> None:
    report = result["verification"]
    if "destination" in result:
        title, outcome = result["destination"], f"{'Published' if result['changed'] else 'Already'} at {result['url']}"
    else:
        title, outcome = result["name"], f"{len(result['files'])} files, {result['size'] / 1e6:.1f} MB"
    print(f"### <code>{html.escape(title)}</code>\n")
    print(f"{outcome}, verified at the level `{report['level']}`.\n")
    print("| What ran | In | Metric | Value | Limit |\n|---|---|---|---|---|")
    for check in report["results"]:
        if check["value"] is not None:
            what = html.escape(f"{check['subject']}: {check['name']}")
            print(f"| {what} | {check['runtime']} | {check['metric']} | {check['value']:.1e} | {check['limit']:g} |")
    print()


def main() -> None:
    result = json.load(sys.stdin)
    for release in (result, *result["others"]):
        print_release(release)
    for warning in result["warnings"]:
        print(f"\n<pre>{html.escape(warning)}</pre>")


if __name__ == "__main__":
    main()
