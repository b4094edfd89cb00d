"""A real Prometheus on loopback, with the shipped configuration pointed at other routers."""

import asyncio
import re
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import yaml

from tests.waiting import until

FOLDER = Path(__file__).parents[2] / "docker" / "prometheus"


class Prometheus:
    def __init__(self, http):
        self._http = http

    async def get(self, path, **parameters):
        async with self._http.get(f"/api/v1/{path}", params=parameters) as reply:
            assert reply.status == 200, (parameters, await reply.text())
            return (await reply.json())["data"]

    async def query(self, expression, by=None):
        """Each series' value, under its label `by` or else its position."""
        result = (await self.get("query", query=expression))["result"]
        return {
            series["metric"][by] if by else position: float(series["value"][1])
            for position, series in enumerate(result)
        }

    async def until(self, expression):
        return await until(lambda: self.query(expression))

    async def shows(self, expression, expected, by=None):
        """Waits for a result. A scrape that overruns its 200 ms hides a router until the next."""

        async def does():
            found.append(await self.query(expression, by))
            return found[-1] == expected

        found = []
        try:
            await until(does)
        except AssertionError as error:
            error.add_note(f"{expression} was last {found[-1:]}, and not {expected}")
            raise


def _configure(folder, routers):
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    [job] = (each for each in config["scrape_configs"] if each["job_name"] == "limpet-router")
    job["static_configs"] = [{"targets": [each.url.removeprefix("http://") for each in routers]}]
    config |= {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    # The same rules, without the minutes of waiting.
    rules = yaml.safe_load((FOLDER / "alerts.yml").read_text())
    for group in rules["groups"]:
        group["interval"] = "200ms"
        for rule in group["rules"]:
            rule.pop("for", None)
    (folder / "alerts.yml").write_text(yaml.safe_dump(rules))


@asynccontextmanager
async def scraping(routers, folder):
    _configure(folder, routers)
    log = folder / "log"
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            "--web.listen-address=127.0.0.1:0",
            stderr=output,
        )
    try:
        await until(lambda: "Server is ready" in log.read_text())
        address = re.search(r'"Listening on".* address=(\S+)', log.read_text())[1]
        async with aiohttp.ClientSession(f"http://{address}") as http:
            prometheus = Prometheus(http)
            await prometheus.until(f"sum(up) == {len(routers)}")
            yield prometheus
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
