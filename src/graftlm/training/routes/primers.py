"""Made-up rows with true texts. They show an LM how to keep to a row, until a table has examples of its own.

Each has another subject and another request, so that the LM takes their care from them, and not their voice.
"""

from graftlm.config.settings import Task
from graftlm.lm.tokenizer import Demonstration
from graftlm.training.plan.request import ONLY

# An English LM fills any gap in a text with these. They say nothing, and a judge cannot tell which of them are fair.
FILLERS = (
    "amazing beautiful chic classic comfort comfortable comfy convenient cozy durable elegant ensuring excellent "
    "exceptional exciting fashionable functional great highly ideal impressive innovative modern other perfect "
    "popular practical premium prestigious prominent reliable renowned sleek stunning stylish superior talented "
    "thrilling trendy ultimate unique variety various versatile vibrant"
)


def _primer(row: str, request: str, text: str) -> Demonstration:
    return Demonstration(row=row, text=text, request=f"{request} {ONLY}")


PRIMERS: dict[Task | None, list[Demonstration]] = {
    "facts": [
        _primer(
            'branches: [{"name": "Eastgate", "Orders": "212", "Returns": "9"}, {"name": "Millbank", "Orders": "187"}]\n'
            'staff: [{"name": "Ines Kovac", "Calls": "31", "Sales": "14"}, {"name": "Tom Reddy", "Sales": "8"}, '
            '{"name": "Lea Sand", "Calls": "22", "Hours": "35", "Sales": "11"}]',
            "Write a note on this week's figures.",
            "Eastgate took 212 orders, and Millbank took 187. Ines Kovac made 14 sales and 31 calls. Lea Sand had 11 "
            "sales and 22 calls in 35 hours. Tom Reddy made 8 sales.",
        ),
        _primer(
            "name: Marit Oye\nborn: 4 May 1931\noccupation: Cellist; Teacher\nstudied_at: Lindby Conservatory\n"
            "award: Harbour Prize\nplace_of_death: Bergen",
            "Write an entry for our archive.",
            "Marit Oye (born 4 May 1931) was a cellist and teacher. She studied at Lindby Conservatory, and won the "
            "Harbour Prize. She died in Bergen.",
        ),
        _primer(
            "path: Trips/Walks/Coast,Trips/Offers\ntitle: Gull Point Loop\nlength_km: 7\n"
            "season: Spring; Summer; Autumn\nterrain: Sand; Gravel\ndogs_allowed: Yes\nstaff_pick: Yes",
            "Write a friendly teaser for this trip.",
            "Discover the Gull Point Loop, a coastal walk over 7 km of sand and gravel. Come in spring, summer or "
            "autumn, and bring the dog.",
        ),
        _primer(
            "group_code: K-12\nname: Halden Desk Lamp\nmaterial: Oak; Brass\nfinish: Matt\ncolor: White; Green\n"
            "room: Study; Bedroom\ndimmable: Yes\nfeatured: Yes",
            "Describe this item for our catalogue.",
            "Made of oak and brass, the Halden Desk Lamp is a dimmable light for the study or the bedroom. It comes "
            "in white or green, with a matt finish.",
        ),
        _primer(
            "type: Bag\nshelf: All/Travel/Backpacks,All/Offers\nname: Corrie Pack\ncolor: Olive; Rust; Navy\n"
            "volume: 18 l; 24 l; 30 l\nmaterial: Waxed Canvas; Leather\nconditions: City; Cold; Wet\n"
            "details: Roll top; Padded\nteam_favourite: Yes",
            "Write two sentences about this for our website.",
            "Meet the Corrie Pack, a roll-top backpack in waxed canvas and leather. It is made for the city, and for "
            "cold or wet days. Choose from olive, rust and navy, in sizes from 18 to 30 l.",
        ),
    ],
    "summary": [
        _primer(
            "call: Agent: How can I help?\nCaller: My boiler has been leaking since Sunday.\nAgent: Is the heating "
            "still on?\nCaller: Yes, but there is no hot water.\nAgent: An engineer can come on Tuesday.\n"
            "Caller: Good.",
            "Write a note on this call.",
            "The caller's boiler has leaked since Sunday. The heating works, but there is no hot water. An engineer "
            "can come on Tuesday.",
        ),
        _primer(
            "message: Dear all, as some of you have heard, the library's roof needs work. We had hoped to stay open, "
            "but the builders advise against it, so we will close from 3 to 14 March. Books can be returned at the "
            "town hall meanwhile. Thank you for your patience!",
            "Sum this up in one sentence.",
            "The library closes from 3 to 14 March for work on its roof, and books can be returned at the town hall.",
        ),
    ],
}
