"""Several suites in one run, since a build costs more than a suite."""

PASSES = "def test_passes():\n    pass\n"


def run_suites(project, suites, code=1):
    """`suites` gives each suite's files and keys; its files go in a folder of its name."""
    tables = {}
    for name, (files, keys) in suites.items():
        project.write({f"{name}/{file}": text for file, text in files.items()})
        tables[name] = {"paths": [name], **keys}
    result = project.configure(test={"suites": tables}).wheelgrid("run", code=code)
    return result, result.record()["suites"]


def counts(suite):
    return {kind: number for kind, number in suite["tests"].items() if number}
