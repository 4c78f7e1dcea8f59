// Keeps the groups and alerts of a cameras file consistent when a camera or a zone is renamed or deleted.

import { filterShapes } from "./cameras-file.js";

/** List the cameras that an alert applies to. Its `camera` is a name, or else a glob as in Python's fnmatch. */
function listAlertCameras(file, alert) {
  if (alert.camera === undefined) return [];
  const namedCameras = file.cameras.filter(({ name }) => name === alert.camera);
  const translateToken = (token) => {
    if (token.length > 2) return token.replace(/\\|^\[\^/g, (text) => text.replace(/.$/, "\\$&")).replace(/^\[!/, "[^");
    return { "*": ".*", "?": "." }[token] ?? RegExp.escape(token);
  };
  const pattern = new RegExp(`^${alert.camera.replace(/\[!?[^\]]+\]|./gs, translateToken)}$`, "s");
  const cameras = namedCameras.length ? namedCameras : file.cameras.filter(({ name }) => pattern.test(name));
  const hasZone = (camera) => filterShapes(camera, "zone").some(({ name }) => name === alert.zone);
  return alert.zone === undefined ? cameras : cameras.filter(hasZone);
}

/** Map the id of each camera and zone to its name as a group's member. */
function indexMemberNames(file) {
  return new Map(
    file.cameras.flatMap((camera) => [
      ...filterShapes(camera, "zone").map((zone) => [zone.id, `${camera.name}/${zone.name}`]),
      [camera.id, camera.name],
    ]),
  );
}

/**
 * Update the groups and alerts of `file`, which is `previousFile` after one rename or deletion.
 * Return a description of each group member, group or alert that no longer applies as it did.
 */
export function updateReferences(file, previousFile) {
  const { groups = {}, alerts = {} } = file.otherKeys;
  const [names, consequences] = [indexMemberNames(file), []];
  const newNames = new Map([...indexMemberNames(previousFile)].map(([id, name]) => [name, names.get(id)]));
  for (const [name, group] of Object.entries(groups)) {
    const removedMembers = group.members.filter((member) => !newNames.get(member));
    group.members = group.members.flatMap((member) => newNames.get(member) ?? []);
    if (!group.members.length) {
      delete groups[name];
      consequences.push(`The group "${name}" is deleted.`);
    } else consequences.push(...removedMembers.map((member) => `The group "${name}" loses "${member}".`));
  }
  for (const [name, alert] of Object.entries(alerts)) {
    const previousCameras = listAlertCameras(previousFile, alert);
    if (previousCameras.length === 1) followRename(alert, previousCameras[0], file);
    const cameraIds = new Set(listAlertCameras(file, alert).map(({ id }) => id));
    if (alert.group === undefined ? !cameraIds.size : !Object.hasOwn(groups, alert.group)) {
      delete alerts[name];
      consequences.push(`The alert "${name}" is deleted.`);
      continue;
    }
    for (const camera of previousCameras) {
      if (!cameraIds.has(camera.id)) consequences.push(`The alert "${name}" no longer applies to "${camera.name}".`);
    }
  }
  for (const [key, table] of Object.entries({ groups, alerts })) {
    if (!Object.keys(table).length) delete file.otherKeys[key];
  }
  return consequences;
}

/** Point an alert that applied only to `previousCamera` at the new names of that camera and of its zone. */
function followRename(alert, previousCamera, file) {
  const camera = file.cameras.find(({ id }) => id === previousCamera.id);
  if (!camera) return;
  const zoneId = filterShapes(previousCamera, "zone").find(({ name }) => name === alert.zone)?.id;
  if (zoneId) alert.zone = camera.shapes.find(({ id }) => id === zoneId)?.name ?? alert.zone;
  const isStillMatched = listAlertCameras(file, alert).includes(camera);
  if (camera.name !== previousCamera.name && !isStillMatched) alert.camera = camera.name;
}
