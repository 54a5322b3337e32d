"""Print the dependencies that users install, each pinned to its lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["tables"], *extras["plot"]):
    print(requirement.replace(">=", "=="))
