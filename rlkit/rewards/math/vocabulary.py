"""The words that are known to leave a number as it is. Any other word beside a number must be the gold's own."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The frame of a sentence that states a number.
VERBS = _words("""
    is are was were be been being has have had will would does do did can must equals equal equaled gets get got makes
    make made earns earn earned pays pay paid costs cost spends spend spent needs need needed takes take took buys buy
    bought sells sell sold gives give gave saves save saved uses use used eats eat ate drinks drink drank receives
    receive received owns own owned keeps keep kept holds hold held contains contain weighs weigh weighed travels
    travel traveled travelled runs run ran walks walk walked drives drive drove reads read writes write wrote collects
    collect collected bakes bake baked works work worked picks pick picked finds find found scores scored remains
    remain remained measures measure measured produces produce produced charges charge charged lasts becomes become
    comes come came totals planted wins win won go goes went put puts add added bring brought fill filled finish
    finished complete completed reach reached cover covered taken given eaten needing working selling buying
""")
FRAME = VERBS | _words("""
    the a an this that these those it he she they we i you there his her its their our your him them
    in on at of for to by with from as and each every per all both now then still so thus hence therefore
    into onto during across through when which who while here today yesterday originally initially
    total totally altogether overall combined together left remaining more long wide tall high deep old away apart
    answer answers final result correct exactly approximately approx about simply just only respectively required
    daily weekly monthly yearly times hope helps o'clock st nd rd th 答案是 答案为 答案 是 为 共 一共 总共 等于 です
""")
NOUNS = _words("""
    value solution number sum product difference quotient remainder amount count quantity price profit change bill
    probability chance ratio fraction percentage average mean median mode maximum minimum area volume perimeter
    circumference length width height depth radius diameter distance speed rate time age weight mass angle slope size
    temperature point coordinate vertex vertices equation expression function interval range domain set vector matrix
    derivative integral limit zeros roots money income salary balance interest score capacity side edge face term way
    person people man men woman women child children kid boy girl student teacher pupil worker player friend guest
    member adult employee customer passenger visitor family team class group staff
    zebra panda gorilla llama koala iguana kangaroo hippo rhino flamingo kiwi papaya umbrella sofa radio domino
    animal dog cat bird fish sheep cattle deer goose geese mouse mice ox oxen cow pig hen duck horse goat bee ant
    apple orange banana pear peach grape lemon mango tomato potato carrot avocado egg cookie cake pie pizza taco
    burrito tortilla soda sandwich candy chocolate bread loaf milk water juice flour sugar rice fruit meal slice
    cd dvd tv book page word letter pen pencil crayon paper card coin dime nickel penny pence ticket stamp sticker
    marble ball
    toy game photo video piano camera box bag cup bottle can jar pack packet basket bowl glass plate piece item bar
    car bus truck bike boat train trip lap house room floor table chair seat shirt t-shirt shoe sock hat pair
    tree flower plant leaf seed bolt brick block tile tooth teeth dice row column digit triangle circle path bath
    feed food gas market store shop school farm farmer night morning fabric fiber
    end beginning start middle rest home class party garden library collection tank pool budget revenue
    gold silver wooden plastic extra additional full leftover fresh good equal unique
    red blue green yellow black white brown pink purple small large big new different distinct possible whole
    个 個 只 本 人 名 位 张 条 件 块 支 辆 棵 朵 次 种 岁 页 台 匹 枚 冊 頭 头 瓶 盒 箱 개 명 마리
""")

# A question often has these too, so there they must not pass for its nouns. They deny, doubt, bound or compute.
_QUALIFIER = re.compile(
    r"""or|nor|not?|none|never|neither|either|cannot|\w+n't|without|except|but|if|unless|whether|instead|other
    |maybe|perhaps|possibly|probably|might|may|could|guess\w*|think\w*|unknown|unsure|unable|impossible
    |wrong|incorrect\w*|false|than|least|most|over|under|above|below|between|beyond|within|up|almost|nearly|around
    |exceed\w*|before|after|negative|minus|plus|opposite|inverse|reciprocal|power|root|squared|cubed|factorial
    |twice|thrice|doubled?|tripled?|multiples?|multiplied|divided|part|step|problem|question""",
    re.VERBOSE,
)
# Numbers, magnitudes and fractions, by the stems that they have in the languages of Europe and Asia.
_NUMBER_WORD = re.compile(
    r"""(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven
    |eigh|nine)ty|hundred|thousand|dozen|half|halve|third|myriad|lakh|lac|crore|grand|gros)(?:e?s)?(?:-\w+)?
    |(?:m|b|tr|quadr|quint|z|gaz)il[lhjyi]i?[oaóõã]\w*
    |mil(?:le?s?|a|hares|lares|liers?|liards?)?|mio|mrd|mln|bn
    |(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+teen|\w+tie|hundred|thousand)ths?
    |\w*(?:i[eè]mes?|avos?|[eé][sc]im[oa]s?)|(?:centa[i]n|centen|cient|d[eo][cz]en|dezen|d[io]u?zain|d[uú]zia)\w*
    |(?:tiers|ter[cç]i?os?|cuartos?|quartos?|quintos?|sextos?|medios?|meios?|demis?)|\w*(?:tausend|hundert|dutzend|tel)e?n?
    |(?:тыс|млн|млрд|милли|сот|десят|дюжин|полов|трет)\w*|.*[十百千万萬亿億兆半倍成割만억천백].*|.*分之.*""",
    re.VERBOSE,
)
MAGNITUDE = re.compile(r"dozen|hundred|thousand|lakhs?|crores?|(?:m|b|tr)il[lhjyi]i?[oaóõã]\w*|милли\w+|[万萬亿億].*")
# Words in -s that are no plural of something counted.
_NO_PLURAL = re.compile(
    r"""\w*(?:ss|us|is|os|as|ics|wards)|perhaps|always|sometimes|besides|quarters|moins|pas|sans|vers
    |apres|tres|[a-z]*(?:stens|falls)|nichts|fois|veces|vezes|decreases|increases|folds""",
    re.VERBOSE,
)

MONTHS = _words("jan feb mar apr may jun jul aug sep oct nov dec")
SUFFIXES = _words("st nd rd th am pm")
ALWAYS_WORDS = _words("or and not to am pm sq cu no")


def is_harmless(word: str) -> bool:
    """For a word in lower case."""
    word = word.removesuffix("'s")
    return word in FRAME or any(form in NOUNS for form in forms(word))


def is_counted_noun(word: str) -> bool:
    """Whether it has the form of a regular English plural, such as "marbles", and is no number such as "tenths"."""
    if not re.fullmatch(r"[a-z-]{3,}s", word) or not re.search("[aeiouy]", word):
        return False
    return not (_NO_PLURAL.fullmatch(word) or changes_a_number(word))


def changes_a_number(word: str) -> bool:
    return bool(_QUALIFIER.fullmatch(word) or _NUMBER_WORD.fullmatch(word))


def forms(word: str) -> set[str]:
    """The word, and whatever it could be the plural of."""
    endings = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("'s", ""))
    return {word} | {word.removesuffix(end) + stem for end, stem in endings if word.endswith(end) and len(word) > 3}


def is_short_word(letters: str) -> bool:
    """Whether two or three letters spell a word. A run in capitals, such as AT, does not."""
    lower = letters.casefold()
    is_known = is_harmless(lower) or lower in MONTHS or letters.istitle()
    return len(letters) in (2, 3) and not letters.isupper() and is_known


def is_long_word(letters: str) -> bool:
    lower = letters.casefold()
    return len(lower) > 4 or (len(lower) == 4 and (is_harmless(lower) or is_counted_noun(lower)))
