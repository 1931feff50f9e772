"""Exact code flags a wrong number, unit, date or symbol, and leaves every right spelling alone."""

import json

import pytest

from graftlm.facts.rows import RowFacts
from graftlm.verdict.amounts import amounts
from graftlm.verdict.quantities import wrong_quantities
from graftlm.verdict.units import convert, kind, unit_names, with_unit

DESK = {"name": "Birch desk", "width_cm": "140", "depth_cm": "60", "Weight (kg)": "18.5", "price_usd": "2499"}
FLAT = {"name": "Mill Loft", "bedrooms": "4", "number_of_baths": "1", "area": "95 m²", "listed": "2023-04-11"}
NEWS = {"story": "The 13 - year - old ferry carried 160, 000 people and cost £ 2. 5 million. It is ninety metres long."}
SHOP = {"hours": json.dumps({"Friday": "11:30-19:0"}), "stars": "4.5", "old price": "€80", "price": "€60"}
CHART = {"table": json.dumps([["", "2017-18"], ["Urban", 0.37], ["Rural", 12.9]])}
DOSE = {"note": "takes 2½ tablets of 20 mg", "group": "AB+", "level": "<7", "low": "-8 °C"}


def check(cells, text, language="en", background=()):
    problems = wrong_quantities(text, RowFacts.of(cells), background, language)
    return [(problem.kind, problem.column, text[slice(*problem.span)]) for problem in problems]


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        (DESK, "It is 140 centimetres wide, weighs 18.5 kilos and costs 2,499 dollars."),
        (DESK, "At 140 x 60 cm and 18.5kg, it is USD 2499, or about $2.5k."),
        (DESK, "It is 1.4 m wide, 23.6 inches deep and 41 lbs, for nearly $2,500."),
        (DESK, "It is 4 ft 7 in wide and weighs under 20 kg."),
        (DESK, "1. It is the one to buy.\n2. You get 140 in the box."),
        (FLAT, "A four-bedroom flat of 95 square metres with 1 bath, listed on April 11th, 2023."),
        (FLAT, "One bedroom faces south. It was listed on 11 Apr 2023, or 04/11/2023, or 11.04.2023."),
        (NEWS, "The 90 m ferry is thirteen years old, cost £2.5m and took 160,000 people."),
        (NEWS, "It cost 2,500,000 pounds, and took a hundred and sixty thousand people."),
        (SHOP, "It opens from 11:30 am to 7 pm, seven days a week, and has 4.5 out of 5 stars."),
        (SHOP, "Save €20, or 25%: it has two prices."),
        (CHART, "In 2018 it was 37 percent in towns, and 13% elsewhere."),
        (DOSE, "She takes two and a half tablets of 0.02 g, is AB+, has <7 and saw minus 8 degrees."),
        (DOSE, "She takes 2 1/2 tablets at 8 degrees below zero."),
        ({"price_min": "20", "built_in": "1990"}, "From $20, and built in 1990."),
        ({"price": "£20-25"}, "Meals cost 20 to 25 pounds, so £20 - £25."),
        ({"visitors": "3 million"}, "It had 3 m visitors."),
        ({"runtime_minutes": "95"}, "It runs for 1 hour and 35 minutes."),
        ({"price": "50", "discount": "20"}, "A 20% price cut."),
        ({"talk": "It took half an hour."}, "It took 30 minutes."),
        ({"size": "12 oz", "rating": "4"}, 'It holds 355 ml, is rated 4/5, and is called "Big 12".'),
        ({"price": "$0.75"}, "It costs 75 cents."),
        ({"sales": json.dumps({"2021": {"units": 40}})}, "It sold 40 in 2021."),
        ({"talk": "I moved there in nineteen ninety-eight, with half a million others."}, "In 1998, 500,000 moved."),
        ({"talk": "so your pressure today is one thirty over eighty five, which is fine."}, "Pressure is 130/85."),
        ({"hemoglobin_g_dl": "13.5", "dose_mg_kg": "15"}, "It is 13.5 g/dL, after 15 mg/kg."),
        ({"co2_g_km": "120", "bmi_kg_m2": "22.5"}, "It emits 120 g/km, at 22.5 kg/m²."),
        ({"price_kg": "15", "fee_all": "40", "score_top": "98"}, "It is $15 per kg, $40 in all, and scores 98%."),
        (DESK, '<style>p {font-size:14px}</style><p style="font-size:14px">Joe&#39;s <img width="600"></p>'),
        (DESK, "See [Oak](https://x.example/p/48213)."),
        (FLAT, "It has:\n  -4 bedrooms\n  -95 m²"),
        ({"bedrooms": "3", "bathrooms": "2"}, "Bedrooms 3 Bathrooms 2"),
        ({"floor": "3", "storeys": "10"}, "The house has 10 floors."),
        ({"weight_kg": "9", "capacity_kg": "120"}, "It bears a weight of 120 kg."),
        ({"salary_k": "85", "Revenue ($M)": "4.2", "price_cents": "1299"}, "$85k, $4.2 million and $12.99."),
        ({"phone": "5551234567"}, "Call 555-123-4567, or +1 (555) 123-4567."),
        ({"phone": "555-123-4567"}, "Call 5551234567."),
        ({"day": "3/5/24"}, "It is on March 5, 2024."),
        ({"day": "2024-03-05", "seats": "20"}, "On 3/5/24, 20 may attend."),
        ({"closes": "17"}, "It closes at 5 pm."),
        ({"low_c": "-18"}, "Keep it at –18 °C."),
        ({"price": "80", "discount": "25"}, "At 25% off, it has a price of $60."),
        ({"language": "C"}, "It links with C and C++."),
    ],
)
def test_a_right_text_has_no_problem(cells, text):
    assert check(cells, text) == []


@pytest.mark.parametrize(
    ("cells", "text", "column", "quote"),
    [
        (DESK, "It is 140 inches wide.", "width_cm", "140 inches"),
        (DESK, "It is 140mm across.", "width_cm", "140mm"),
        (DESK, "It is 60 cm wide.", "width_cm", "60 cm"),
        (DESK, "It has a depth of 75 cm.", "depth_cm", "75 cm"),
        (DESK, "It weighs 18.5 lbs.", "Weight (kg)", "18.5 lbs"),
        (DESK, "It weighs 2499 kg.", "price_usd", "2499 kg"),
        (DESK, "It costs €2,499.", "price_usd", "€2,499"),
        (DESK, "It costs 2,499 Canadian dollars.", "price_usd", "2,499 Canadian dollars"),
        (FLAT, "It has 4 baths.", "number_of_baths", "4"),
        (FLAT, "It has five bedrooms.", "bedrooms", "five"),
        (FLAT, "It has 95 sq. ft. in all.", "area", "95 sq. ft"),
        (FLAT, "It was listed on November 4, 2023.", "listed", "November 4, 2023"),
        (FLAT, "It was listed on 2023-11-04.", "listed", "2023-11-04"),
        (NEWS, "The ferry is 90 feet long.", "story", "90 feet"),
        (NEWS, "It cost $2.5 million.", "story", "$2.5 million"),
        (DOSE, "She takes 20 g.", "note", "20 g"),
        (DOSE, "Her group is AB-.", "group", "AB-"),
        (DOSE, "Her level is >7.", "level", ">7"),
        (DOSE, "The low was 8 °C.", "low", "8 °C"),
        (DOSE, "The low was -8 degrees Fahrenheit.", "low", "-8 degrees Fahrenheit"),
        ({"price": "30", "currency": "EUR"}, "It costs $30.", "price", "$30"),
        ({"Price (INR)": "799"}, "It costs 799 yen.", "Price (INR)", "799 yen"),
        ({"warranty_months": "6"}, "It is covered for six years.", "warranty_months", "six years"),
        ({"spec": json.dumps({"memory_gb": 16})}, "It has 16 MB.", "spec", "16 MB"),
        (DESK, 'It is 140" across.', "width_cm", '140"'),
        ({"grade": "B"}, "It got a B+.", "grade", "B+"),
        ({"high_c": "21"}, "A high of 21°F.", "high_c", "21°F"),
        ({"balance": "-120"}, "The balance is 120.", "balance", "120"),
    ],
)
def test_a_contradiction_names_its_column_and_its_words(cells, text, column, quote):
    assert check(cells, text) == [("contradicted", column, quote)]


@pytest.mark.parametrize(
    ("cells", "text", "quote"),
    [
        (DESK, "It costs $2,499 million.", "$2,499 million"),
        (DESK, "It weighs 185 kg.", "185 kg"),
        (DESK, "It weighs about 30 kg.", "30 kg"),
        (DESK, "It comes with 3 years of cover.", "3 years"),
        (NEWS, "It carried 16,000 people.", "16,000"),
        (NEWS, "It carried forty thousand people.", "forty thousand"),
        (SHOP, "It closes at 9 pm.", "9 pm"),
        (CHART, "It was 73% in towns.", "73%"),
        (DOSE, "She takes 2¼ tablets.", "2¼"),
    ],
)
def test_a_number_that_no_input_gives_is_unsupported(cells, text, quote):
    assert check(cells, text) == [("unsupported", None, quote)]


def test_a_message_names_the_unit_that_was_assumed():
    [problem] = wrong_quantities("It weighs 13.5 g.", RowFacts.of({"weight_kg": "13.5"}), (), "en")
    assert problem.message == "The text has '13.5 g', where weight_kg has '13.5 kg'."


def test_only_a_whole_and_sure_unit_moves_to_its_number():
    assert with_unit("area sq ft", "900") == ("area", "900 sq ft")
    assert with_unit("price (usd)", "9") == ("price", "$9")
    for name in ("dose mg kg", "price kg", "fee all", "games won", "price min", "built in", "kg"):
        assert with_unit(name, "9") == (name, "9")


def test_the_background_gives_numbers_too():
    assert check(DESK, "Return it within a 45-day window.", background=["Mention our 45-day returns."]) == []


@pytest.mark.parametrize(
    ("language", "cells", "right", "wrong", "quote"),
    [
        ("de", {"Preis": "1.299,50 €"}, "Es kostet 1299,50 Euro.", "Es kostet 1.299,50 Dollar.", "1.299,50 Dollar"),
        ("de", {"Tag": "2024-06-02"}, "Am 2. Juni 2024.", "Am 6. Februar 2024.", "6. Februar 2024"),
        ("fr", {"poids_kg": "1200"}, "Il pèse 1 200 kilogrammes.", "Il pèse 1 200 grammes.", "1 200 grammes"),
        ("es", {"largo": "25 m"}, "Mide veinticinco metros.", "Mide veinticinco pies.", "veinticinco pies"),
        ("ru", {"вес": "7 кг"}, "Весит 7 килограмм.", "Весит 7 г.", "7 г"),
        ("hi", {"कीमत": "450"}, "कीमत ४५० है।", "कीमत ५४० है।", "५४०"),
        ("zh", {"重量": "30 kg", "销量": "20000"}, "重30千克，售出2万件。", "重30克。", "30克"),
        ("pl", {"waga": "4 kg"}, "Ten kg to dużo, a ten ma 4 kilogramy.", "Ten stół waży 10 kg.", "10 kg"),
        ("it", {"posti": "40 kg"}, "Ne porta 40 in auto.", "Ne porta 40 g.", "40 g"),
    ],
)
def test_a_language_is_read_by_its_own_words(language, cells, right, wrong, quote):
    assert check(cells, right, language) == []
    assert [found[2] for found in check(cells, wrong, language)] == [quote]


def test_the_polish_ten_is_no_number():
    assert [len(amounts("ten", language)) for language in ("en", "pl")] == [1, 0]


def test_a_number_that_prose_may_spell_in_unknown_words_is_left_to_the_judge():
    cells = {"opis": "Stół waży dwanaście kilogramów i został zrobiony z drewna dębowego w małej pracowni."}
    assert check(cells, "Stół waży 12 kg.", "pl") == []
    assert check(cells, "Stół waży 127 kg.", "pl") == [("unsupported", None, "127 kg")]


def test_any_two_units_of_a_kind_convert_or_say_that_they_do_not():
    units = sorted({unit for some in unit_names("en").values() for unit in some if kind(unit) != "money"})
    firsts = {kind(unit): unit for unit in units}
    fixed = [unit for unit in units if convert(1, unit, firsts[kind(unit)]) is not None]
    assert set(units) - set(fixed) == {"electric-ampere", "electric-milliampere"}


def test_endless_digits_are_read():
    assert check({"code": "7" * 5000}, "1" + ",000" * 500 + " and " + "7" * 5000 + " km", "xx")
