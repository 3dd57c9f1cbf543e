import colorsys

import pytest

from stream_app.views.html.colours import arm_colours

HUES = {"red": 0, "orange": 30, "green": 135, "blue": 210}


def hue(colour):
    return 360 * colorsys.rgb_to_hsv(*bytes.fromhex(colour[1:]))[0]


@pytest.mark.parametrize("spelling", ["{}", "dark{}", "button-{}", "{}_2", "{}Button"])
def test_an_arm_that_is_named_as_a_colour_is_drawn_in_it_and_no_other_arm_is(spelling):
    colours = arm_colours(["control", "other", *map(spelling.format, HUES), "reduced"])
    assert [hue(colour) for colour in colours[2:-1]] == pytest.approx(list(HUES.values()), abs=10)
    assert len(set(colours)) == len(colours)


def test_arms_of_one_colour_get_shades_of_it():
    colours = arm_colours(["Green", "light green", "GREEN-3"])
    assert [hue(colour) for colour in colours] == pytest.approx([HUES["green"]] * 3, abs=10)
    assert len(set(colours)) == 3


def test_sixty_arms_all_differ():
    assert len(set(arm_colours([f"arm {n}" for n in range(60)]))) == 60
