"""The models and cameras that a server offers, under the names that requests use."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from headcount.cameras.config import Camera, Cameras, load_cameras
from headcount.errors import SettingsError
from headcount.inference.counter_pool import CameraModels
from headcount.models.model_directory import Model, load_model
from headcount.storage import Location
from headcount.web.errors import ApiError


@dataclass(frozen=True)
class Catalog:
    models: dict[str, Model] = field(default_factory=dict)  # The first is the default.
    cameras: Cameras = field(default_factory=Cameras)
    model_names_by_camera: dict[str | None, str] = field(default_factory=dict)  # Only for cameras that set `model`.

    @property
    def default_model_name(self) -> str:
        return next(iter(self.models))

    def get_camera(self, name: str | None) -> Camera:
        if name is None:
            return self.cameras.fallback
        if name not in self.cameras:
            raise ApiError("unknown_camera", f"the server's cameras file has no camera {name!r:.80}")
        return self.cameras[name]

    def resolve_model_name(self, name: str | None, camera_name: str | None) -> str:
        """Return the key in `models` of the requested `name`, or else of the camera's model, or else of the default."""
        if name is None:
            return self.model_names_by_camera.get(camera_name, self.default_model_name)
        if name in self.models:
            return name
        if name == "default":
            return self.default_model_name
        raise ApiError("unknown_model", f"no model {name!r:.80} is loaded; expected one of: {', '.join(self.models)}")


def load_catalog(model_locations: Sequence[Location], zones: Location | None) -> Catalog:
    """Load `model_locations`, the cameras file `zones`, and the models that its cameras name.

    A model directory is named by its last path component, so that no response contains a path.
    """
    models: dict[str, Model] = {}
    for model in map(load_model, model_locations):
        if models.setdefault(_get_short_name(model), model).name != model.name:
            raise SettingsError(
                "two model directories have the same name, so the model query parameter would be ambiguous"
            )
    catalog = Catalog(models, load_cameras(zones))
    camera_models = CameraModels.load(models[catalog.default_model_name], catalog.cameras)
    for camera_name, camera in catalog.cameras.items():
        if camera.connection.model:
            model = camera_models.get_model(camera)
            name = _get_short_name(model)
            if models.setdefault(name, model).name != model.name:  # As with north/model and south/model.
                name = f"{name}-{model.manifest.weights_hash[:8]}"
                models[name] = model
            catalog.model_names_by_camera[camera_name] = name
    return catalog


def _get_short_name(model: Model) -> str:
    return model.name.rpartition("/")[2]
