"""The retained MQTT topics of the feed, and the discovery messages that make each one a Home Assistant entity."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import xxhash

from headcount.live.status import WatchStatus

DISCOVERY_PREFIX = "homeassistant"
_PEOPLE_SENSOR = {"state_class": "measurement", "suggested_display_precision": 0, "icon": "mdi:account-group"}


def build_state_messages(prefix: str, status: WatchStatus) -> dict[str, str]:
    """Return the JSON payload of each camera, group and alert, by topic."""
    documents: dict[str, Any] = {}
    for name, camera in status.cameras.items():
        document = camera.model_dump(mode="json", include={"state", "count", "captured_at", "crossings"})
        zones = {zone_name: zone.model_dump(exclude={"has_area"}) for zone_name, zone in camera.zones.items()}
        documents[_join_topic(prefix, "cameras", name)] = document | {"camera": name, "zones": zones}
    for name, count in status.groups.items():
        documents[_join_topic(prefix, "groups", name)] = {"group": name, "count": count}
    for alert in status.alerts:
        topic = _join_topic(prefix, "raised", alert.alert, alert.camera or alert.group or "")
        documents[topic] = alert.model_dump(mode="json") | {"raised": alert.raised_at is not None}
    return {topic: json.dumps(document) for topic, document in documents.items()}


def build_discovery_messages(prefix: str, status: WatchStatus) -> dict[str, str]:
    messages = {}
    for component, device, topic, expression, fields in _iter_entities(prefix, status):
        # Discovery ids allow only [\w-]. The hash keeps names apart that differ only in other characters.
        slug = re.sub(r"[^\w-]+", "_", f"{device}_{fields['name']}", flags=re.ASCII)[:60]
        unique_id = f"headcount_{slug}_{xxhash.xxh32_hexdigest(f'{topic} {expression}'.encode())}"
        config = fields | {
            "unique_id": unique_id,
            "state_topic": topic,
            "value_template": f"{{{{ {expression} }}}}",
            "availability_topic": f"{prefix}/status",
            "device": {"identifiers": [f"{prefix}/{device}"], "name": device, "manufacturer": "headcount"},
        }
        messages[f"{DISCOVERY_PREFIX}/{component}/{unique_id}/config"] = json.dumps(config)
    return messages


def _iter_entities(prefix: str, status: WatchStatus) -> Iterator[tuple[str, str, str, str, dict[str, Any]]]:
    """Yield (component, device name, state topic, Jinja expression, further fields). Null renders as unknown."""
    people = _PEOPLE_SENSOR | {"unit_of_measurement": "people"}
    for name, camera in status.cameras.items():
        topic = _join_topic(prefix, "cameras", name)
        yield "sensor", name, topic, "value_json['count']", people | {"name": "People"}
        yield "sensor", name, topic, "value_json['state']", {"name": "State", "entity_category": "diagnostic"}
        for zone_name, zone in camera.zones.items():
            path = f"value_json['zones'][{json.dumps(zone_name, ensure_ascii=False)}]"
            yield "sensor", name, topic, f"{path}['count']", people | {"name": zone_name}
            if zone.has_area:
                density = {"unit_of_measurement": "people/m²", "suggested_display_precision": 2}
                yield "sensor", name, topic, f"{path}['per_m2']", people | density | {"name": f"{zone_name} density"}
        for line, counts in camera.crossings.items():
            for direction in counts:
                expression = f"value_json['crossings'][{json.dumps(line, ensure_ascii=False)}]['{direction}']"
                total = {"name": f"{line} {direction}", "state_class": "total_increasing"}
                yield "sensor", name, topic, expression, people | total
    for name in status.groups:
        yield "sensor", name, _join_topic(prefix, "groups", name), "value_json['count']", people | {"name": "People"}
    for alert in status.alerts:
        device = alert.camera or alert.group or ""
        topic, expression = _join_topic(prefix, "raised", alert.alert, device), "'ON' if value_json.raised else 'OFF'"
        yield "binary_sensor", device, topic, expression, {"name": alert.alert, "device_class": "safety"}


def _join_topic(prefix: str, *names: str) -> str:
    """Percent-encode each name, because /, + and # have a meaning in a topic."""
    return "/".join([prefix, *(quote(name, safe="") for name in names)])
