"""A stand-in for GitHub's runner: it carries out a workflow's own steps, each job in folders of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import yaml
from support.project import git


def read_yaml(path):
    return yaml.load(path.read_text(), yaml.BaseLoader)


def evaluate(expression, context):
    def look_up(match):
        value = context
        for key in match[0].split("."):
            value = value.get(key, "") if isinstance(value, dict) else ""
        return repr(value)

    python = re.sub(r"!(?!=)", " not ", expression).replace("&&", " and ").replace("||", " or ")
    python = re.sub(r"(?<![\w'-])[a-z]+(\.[A-Za-z_]+)+", look_up, python)
    return eval(f"({python})", {"always": lambda: True, "cancelled": lambda: False, "fromJSON": json.loads})


def fill(text, context):
    if whole := re.fullmatch(r"\$\{\{([^{}]*)\}\}", text):
        return evaluate(whole[1], context)
    return re.sub(r"\$\{\{([^{}]*)\}\}", lambda match: str(evaluate(match[1], context)), text)


def is_due(step, context, all_well):
    condition = step.get("if", "${{ True }}")
    return (all_well or re.search(r"always\(|cancelled\(", condition)) and fill(condition, context)


def read_pairs(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines())


class GitHub:
    def __init__(self, project, event, ref="refs/heads/main", secrets=None):
        self.project, self.secrets = project, secrets or {}
        self.folder = project.root.with_name(f"github-{uuid.uuid4().hex[:8]}")
        self.artifacts = self.folder / "artifacts"
        self.artifacts.mkdir(parents=True)
        self.commit = git(project.root, "rev-parse", "HEAD")
        self.env = {"GITHUB_ACTIONS": "true", "GITHUB_EVENT_NAME": event, "GITHUB_REF": ref, "GITHUB_SHA": self.commit}
        self.results, self.log, self.given_secrets = {}, "", set()

    def run(self, name):
        """The jobs' results and outputs, by job."""
        done = {}
        for job_name, job in read_yaml(self.project.root / ".github/workflows" / name)["jobs"].items():
            needs = job.get("needs", [])
            context = {"needs": {need: done[need] for need in ([needs] if isinstance(needs, str) else needs)}}
            if not is_due(job, context, all(need["result"] == "success" for need in context["needs"].values())):
                done[job_name] = {"result": "skipped"}
            elif "uses" in job:
                done[job_name] = self._call(Path(job["uses"]).name)
            else:
                cells = fill(job["strategy"]["matrix"]["cell"], context) if "strategy" in job else [None]
                ran = [self._job(job_name, job, {**context, "matrix": {"cell": cell}}) for cell in cells]
                done[job_name] = min(ran, key=lambda one: one["result"] == "success")
            self.results[job_name] = done[job_name]["result"]
        return done

    def _call(self, name):
        jobs = self.run(name)
        outputs = read_yaml(self.project.root / ".github/workflows" / name)["on"]["workflow_call"]["outputs"]
        return {
            "result": "failure" if any(job["result"] == "failure" for job in jobs.values()) else "success",
            "outputs": {key: fill(output["value"], {"jobs": jobs}) for key, output in outputs.items()},
        }

    def _job(self, name, job, context):
        home = self.folder / f"{name}-{uuid.uuid4().hex[:8]}"
        for folder in ("work", "temp"):
            (home / folder).mkdir(parents=True)
        context = {**context, "runner": {"temp": str(home / "temp")}, "steps": {}, "secrets": self.secrets}
        env = self.project.environment({**self.env, "RUNNER_TEMP": str(home / "temp")})
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env |= {key: fill(value, context) for key, value in job.get("env", {}).items()}
        all_well = self._steps(name, job["steps"], home, env, context)
        outputs = {key: fill(value, context) for key, value in job.get("outputs", {}).items()}
        return {"result": "success" if all_well else "failure", "outputs": outputs}

    def _steps(self, job_name, steps, home, env, context):
        all_well = True
        for step in steps:
            # The wheelgrid under test is on PATH already; the installing step has a test of its own.
            if not is_due(step, context, all_well) or step.get("name") == "Install wheelgrid":
                continue
            if "run" in step:
                all_well &= self._shell(job_name, step, home, env, context)
            elif step["uses"].startswith("./"):
                action = read_yaml(home / "work" / step["uses"] / "action.yml")
                all_well &= self._steps(job_name, action["runs"]["steps"], home, env, context)
            else:
                self._action(
                    step["uses"].partition("@")[0], {k: fill(v, context) for k, v in step["with"].items()}, home
                )
        return all_well

    def _shell(self, job_name, step, home, env, context):
        files = {name: home / name for name in ("GITHUB_ENV", "GITHUB_OUTPUT")}
        for path in files.values():
            path.write_text("")
        own = {key: fill(value, context) for key, value in step.get("env", {}).items()} | files
        if set(own.values()) & set(self.secrets.values()):
            self.given_secrets.add(job_name)
        # Containers are not what most of these tests are about.
        on_host = 'wheelgrid() { command wheelgrid "$@" --runtime host; }\n' * (self.project.runtime == "host")
        command = ["bash", "-e", "-c", on_host + step["run"]]
        ended = subprocess.run(command, cwd=home / "work", env=env | own, capture_output=True, text=True)
        self.log += f"+ {step['run']}\n{ended.stdout}{ended.stderr}"
        env.update(read_pairs(files["GITHUB_ENV"]))
        context["steps"][step.get("id")] = {"outputs": read_pairs(files["GITHUB_OUTPUT"])}
        return ended.returncode == 0

    def _action(self, name, inputs, home):
        if name == "actions/checkout":
            git(home, "clone", "-q", self.project.root, "work")
            git(home / "work", "checkout", "-q", "--detach", self.commit)
        elif name == "actions/upload-artifact":
            if Path(inputs["path"]).is_dir():
                hidden = None if inputs.get("include-hidden-files") == "true" else shutil.ignore_patterns(".*")
                shutil.copytree(inputs["path"], self.artifacts / inputs["name"], ignore=hidden)
        elif name == "actions/download-artifact" and "name" in inputs:
            shutil.copytree(self.artifacts / inputs["name"], inputs["path"])
        elif name == "actions/download-artifact":
            for artifact in self.artifacts.glob(inputs["pattern"]):
                shutil.copytree(artifact, Path(inputs["path"], artifact.name))
        else:
            raise AssertionError(f"{name} is not on this runner, which is no Ubuntu")
