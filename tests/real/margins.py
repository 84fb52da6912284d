def assert_wide_margin(result, record_property):
    """A right conversion must pass by a wide margin, or another machine's rounding could fail it."""
    report = result.json["verification"]
    record_property("verification", {measure["name"]: measure["error"] for measure in report["measures"]})
    assert max(measure["error"] for measure in report["measures"]) < report["tolerance"] / 5
