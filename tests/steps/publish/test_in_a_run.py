from steps.publish.services import GITHUB_TOKEN, GitHubServer
from support.project import git


def test_a_tags_push_releases_and_no_build_or_test_sees_the_token(project):
    with GitHubServer() as github:
        entry = {"to": "github://acme/ops", "endpoint": f"{github.url}/api", "tags": ["v*"]}
        look = ['test "$GITHUB_WORKFLOW" = release && ! env | grep ghs_']
        project.configure(publish=[entry], build={"before": look}, test={"before": look}).commit()
        git(project.root, "tag", "v1")
        project.runner["pass-env"] = ["GITHUB_*"]
        project.env |= {"GITHUB_REF": "refs/tags/v1", "GITHUB_TOKEN": GITHUB_TOKEN, "GITHUB_WORKFLOW": "release"}

        for command, code in (("plan", 0), ("publish", 4)):
            result = project.wheelgrid(command, env={"GITHUB_EVENT_NAME": "release"}, code=code)
            assert "GitHub's release event. To publish, start" in " ".join(result.text.split())
        assert github.requests == []

        result = project.wheelgrid("run", "--verbose", env={"GITHUB_EVENT_NAME": "push"})
        assert github.files[result.wheel().name] == result.wheel().read_bytes()
        assert GITHUB_TOKEN not in result.text
        url = f"{github.url}/acme/ops/releases/download/v1/{result.wheel().name}"
        assert project.wheelgrid("repro", url, "--json", folder=None).json["same_outcome"]
