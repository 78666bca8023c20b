"""Units by their spellings. They are told apart, and never converted."""

# Each line is one unit. A name may also take a plural -s.
_TABLE = """
metre meter m 米 м
kilometre kilometer km 千米 公里 км
centimetre centimeter cm 厘米 см
millimetre millimeter mm 毫米 мм
decimetre decimeter dm 分米
micrometre micrometer micron microm
nanometre nanometer nm
inch inches in
foot feet ft
yard yd
mile mi
acre
hectare ha 公顷
gram gramme g 克
kilogram kilo kg 千克 公斤 кг
milligram mg
microgram microg
tonne ton 吨
pound lb £ gbp
ounce oz
litre liter l L 升 л
millilitre milliliter ml mL 毫升 мл
gallon gal
quart qt
pint
tablespoon tbsp
teaspoon tsp
second sec s 秒
millisecond ms
microsecond
minute min 分钟
hour hr h 小时
day 天
week 周
month 个月
year yr 年
dollar $ usd buck 美元
cent ¢
euro € eur
yuan yen ¥ rmb 元 円
peso
rupee ₹ inr rs
degree ° deg 度
radian rad
celsius centigrade C
fahrenheit F
kelvin K
newton N
kilonewton kN
joule J
kilojoule kJ
calorie cal
kilocalorie kcal
electronvolt eV
watt W
kilowatt kW
kilowatt-hour kWh
volt V
ampere amp A
ohm Ω
hertz Hz
pascal Pa
kilopascal kPa
atmosphere atm
mole mol
byte
kilobyte KB kB
megabyte MB
gigabyte GB
terabyte TB
percent % pct
unit
"""
SYMBOLS = {spelling: line.split()[0] for line in _TABLE.strip().splitlines() for spelling in line.split()}
RATES = {
    "mph": ("mile", "hour"),
    "kph": ("kilometre", "hour"),
    "kmph": ("kilometre", "hour"),
    "mpg": ("mile", "gallon"),
}
POWERS_BEFORE = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "cu": 3, "立方": 3}
POWERS_AFTER = {"squared": 2, "cubed": 3}
PER = frozenset({"/", "per", "a", "an", "each", "every"})
# An amount of these says the same with or without what follows: "$5" and "$5 a day", "20°" and "20 °C".
OPEN_ENDED = frozenset({"dollar", "cent", "euro", "yuan", "rupee", "degree"})
# These are as likely to be variables, as in 4m^2 and 2mg, unless they are set as text.
LIKE_VARIABLES = frozenset({*"mgshlLCFKNJWVA", "mg", "ms", "in", "ha", "rs"})
SCALES = {
    **{"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12},
    **{"万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8},
}


def unit(word: str) -> str | None:
    """The unit that a word spells. Case matters only in a single letter."""
    if word in SYMBOLS or len(word) == 1 or word == "MM":  # which is millions
        return SYMBOLS.get(word)
    lower = word.casefold()
    return SYMBOLS.get(lower) or (SYMBOLS.get(lower.removesuffix("s")) if len(lower) > 2 else None)


def is_word(letters: str) -> bool:
    """Whether the letters spell a unit, and can hardly be variables."""
    return letters.casefold() in RATES or (unit(letters) is not None and letters not in LIKE_VARIABLES)
