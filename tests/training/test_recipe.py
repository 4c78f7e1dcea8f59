import pytest

from headcount.errors import SettingsError
from headcount.training.recipe import Recipe, list_recipe_names, load_recipe
from support.factories import write_file


@pytest.mark.parametrize("name", list_recipe_names())
def test_a_recipe_round_trips_through_its_stored_form(name):
    recipe = load_recipe(name)
    assert Recipe.model_validate(recipe.model_dump(mode="json", by_alias=True)) == recipe


def test_a_recipe_file_extends_a_bundled_one(tmp_path):
    path = write_file(tmp_path / "r.toml", '\ufeffExtends = "paper"\r\n[Crops]\r\nFlip = true\r\n')
    recipe = load_recipe(str(path), seed=3)
    assert (recipe.loss, recipe.crops.kind, recipe.crops.flip, recipe.seed) == ("squared", "nine-patches", True, 3)


def test_a_custom_architecture_extends_the_neutral_base(tmp_path):
    recipe = load_recipe(str(write_file(tmp_path / "r.toml", 'architecture = "my_package.nets:Net"\npasses = 10')))
    assert (recipe.optimizer.name, recipe.column_stage_fraction, recipe.get_model_kwargs()) == ("adamw", 0, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pases = 3", "unknown key 'pases'; did you mean 'passes'"),
        ("[crops]\nsiz = 3", "crops: unknown key 'siz'"),
        ("[crops]\nscales = [2, 1]", r"crops.scales: expected \[minimum, maximum\]"),
        ("passes = -1", "passes: Input should be greater than 0"),
        ('extends = "papr"', "did you mean 'paper'"),
        ('architecture = "mobilnet"', "did you mean 'mobilenet'"),
        ('architecture = "mobilenet"', "need columns = "),
        ('loss = "poison"', "loss: "),
        ("# nothing", "is empty"),
        ("passes 3", "not valid TOML"),
    ],
)
def test_an_invalid_recipe_names_the_cause(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        load_recipe(str(write_file(tmp_path / "r.toml", text)))
