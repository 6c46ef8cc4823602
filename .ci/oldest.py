"""Print what the tests need, with each floor that settings.ini gives to users turned into a pin."""

from configparser import ConfigParser
from pathlib import Path

settings = ConfigParser()
settings.read(Path(__file__).parents[1] / "settings.ini", encoding="utf-8")
print(settings["dependencies"]["install"].replace(">=", "=="))
for name, lines in settings["extras"].items():
    if name not in ("dev", "bench"):
        print(lines.replace(">=", "=="))
print(settings["extras"]["dev"])
