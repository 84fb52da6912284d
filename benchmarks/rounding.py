"""Trains real LoRAs, and prints how far peft's merge and hubtool's release are from each trained model.

The first table is the README's. The second shows what verification measures, and whether it passes each merge.
"""

import re
import tempfile
from pathlib import Path

import hubtool
from hubtool.release.checks import NOISE
from tests.support.faint_adapters import kl_from, merge_with_peft, train_lora

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
RUNS = ((GRANITE, 16, 5e-6), (SMOLLM2, 16, 2e-5), (SMOLLM2, 100, 2e-5), (GRANITE, 16, 2e-4))


def verdict_on(folder: Path, adapter: Path) -> str:
    try:
        report = hubtool.verify(folder, options=hubtool.Options(source=adapter)).verification
    except hubtool.CheckFailed as failure:
        shares = re.findall(r"\d+%", str(failure))
        return f"fails: {shares[0]} of the change, {shares[1]} of the effect"
    noise = next(check.value for check in report.results if check.metric == NOISE)
    return f"passes: {report.delta_kept:.0%} of the effect, noise {noise:.2f}"


divergences = ["| LoRA | The base | peft's merge | hubtool |", "|---|---|---|---|"]
verdicts = ["| LoRA | peft's merge | hubtool |", "|---|---|---|"]
for base, steps, learning_rate in RUNS:
    with tempfile.TemporaryDirectory() as temporary:
        adapter, by_peft, release = (Path(temporary, name) for name in ("adapter", "peft", "release"))
        live = train_lora(base, adapter, steps=steps, learning_rate=learning_rate)
        merge_with_peft(base, adapter, by_peft)
        hubtool.convert(adapter, release, options=hubtool.Options(verify="none"))
        title = f"{base.partition('/')[2]}, {steps} steps at {learning_rate:.0e}"
        figures = [f"{kl_from(live, folder):.2g}" for folder in (base, by_peft, release)]
        divergences.append(f"| {title} | {' | '.join(figures)} |")
        verdicts.append(f"| {title} | {verdict_on(by_peft, adapter)} | {verdict_on(release, adapter)} |")
print(*divergences, "", *verdicts, sep="\n")
