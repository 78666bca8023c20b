"""The rule of docs/verifier.md by example. Each line of a table is `answer | gold`, or `answer | gold | question`."""
# ruff: noqa: RUF001  (the look-alike characters are what is tested)

import time

import pytest

from rlkit import verify_math
from rlkit.rewards.math.verify import gold_problem

WRONG = {
    "a letter of the gold is no unit": r"""
        2 | 2ab
        2a+3 | 2a+3c
        4m^2 | 4m^3
        \frac{1}{3}\pi r^2 | \frac{1}{3}\pi r^2 h
        4 | 4m^2
        3 | 3s
        2 | 2mg
        5 | 5 xy
        2 | 2abcd
        2\pi | 2\pi h
        2\pi h | 2\pi
        2\pi r | 2\pi r h
        u | u + at
        \frac12 | \frac12 at^2
        ax | ax + by
        7x | 7x m
        3r^2 | 3R^2
        2at | 2
        6 | 6t
        x + 2 | x + 2g
        l w | l w h
        \sqrt{2} | \sqrt{2gh}
    """,
    "units and words must be the gold's": r"""
        5 km | 5 cm
        3 am | 3 pm
        March 5 | April 5
        20% decrease | 20% increase
        20% | 20% increase
        5 | April 5
        May 5 | June 5
        5\text{ km} | 5\text{ cm}
        5 m | 5 m^2
        5 square feet | 5 cubic feet
        60 km/h | 60 km
        60 mph | 60 km/h
        9.8 m/s | 9.8 m/s^2
        €18 | $18
        18 cents | \$18
        $5 per week | $5 per day
        30°F | 30°C
        2 hours | 2 minutes
        5 apples | 5 oranges
        5 red balls | 5 blue balls
        5 apples | 5 kg
        300 BC | 300 AD
        5 miles north | 5 miles south
        $40 loss | $40 profit
        5 | 5 million
        5 billion | 5 million
        2 hours 30 seconds | 2 hours 30 minutes
        5 千克 | 5 千米
        \frac{1}{2} kg | \frac{1}{2} g
        \sqrt{2} cm | \sqrt{2} mm
        5 mm | 5 m
        .5 cm | 5 cm
        2x+1 cm | 2(x+1) cm
        5 lemon | 5 melon
        2 rad | 2^\circ
        50 kg | 50%
        (3 cm, 4 cm) | (3 m, 4 m)
        5 mV | 5 MV
        page 5 | chapter 5
        $\boxed{5}$ km | 5 cm
        \boxed{5} m. | 5 cm
        \boxed{5} Millionen | 5
        \boxed{5}万 | 5
        \boxed{0.5}\% | 0.5
    """,
    "a sum must be worked out": r"""
        12 * 13 | 156
        12 \times 13 | 156
        12 x 13 | 156
        12(13) | 156
        100 + 56 | 156
        200 - 44 | 156
        312/2 | 156
        312 ÷ 2 | 156
        2^{10} | 1024
        \sqrt{144} | 12
        5! | 120
        \binom{5}{2} | 10
        \log_2 16 | 4
        \sin 30^\circ | 0.5
        |-4| | 4
        1/2 + 1/3 | \frac{5}{6}
        \frac{1+2}{4} | 0.75
        20% of 50 | 10
        x = 2 + 3 | x = 5
        (1+2, 4) | (3, 4)
        2*3*\pi | 6\pi
        \frac{6}{1.5} | 4
        2(3) | 5
        \frac{144}{12} | 12 | What is 144 divided by 12?
        \frac{100}{4} | 25 | 100 sweets are shared by 4 children. How many does each get?
        7/2 | 3.5 | What is 7 / 2?
        \frac{6}{8} | \frac34 | Simplify $\frac{6}{8}$.
        10^3 | 1000 | Compute 10^3.
        (x+1)^2 | x^2+2x+1 | Expand $(x+1)^2$.
        \sqrt{8} | 2\sqrt{2} | Simplify $\sqrt8$.
        12*13 | 156 | Evaluate the expression 12*13.
        12*13 | 156 | Write 12*13 as a power or a number.
        2x = 10 | x = 5
        2x = 10 | 10
    """,
    "dates, ranges and times are no arithmetic": r"""
        2024-03-05 | 2024-05-03
        10-20 | 20-30
        2:30 | 1:15
        -10 | 10-20
        10-20 | -10
        2016 | 2024-03-05
        3/6/2024 | 1/2/2024
        2 | 4:2
        4:2 | 2
        12:30 | 0.4
        2:30 | \frac{1}{15}
        10–20 | 20–30
        5-7 days | 1-3 days
        1:2:3 | 2:4:6
        10:30:00 | 5:15:00
        555-1234 | 556-1235
        3:30 | 3:30 PM
        1990-1995 | 2000-2005
        March 5, 2024 | March 6, 2024
    """,
    "letters are no product": r"""
        VI | IV
        DCB | BCD
        vi | iv
        XL | LX
        BA | AB
        dcb | bcd
        no | on
        TGCA | ACGT
        B1A2 | A1B2
        2FA | 2AF
        C B A | A B C
        \text{VI} | \text{IV}
        HO2 | H2O
        dog | god
        NaCl | ClNa
    """,
    "an unknown word changes the number": r"""
        不是 5 | 5
        5 Millionen | 5
        5\text{万} | 5
        5万 | 5
        5 millones | 5
        5 milliards | 5
        5 milhões | 5
        5 миллионов | 5
        5 lakhs | 5
        5 crore | 5
        5 tiers | 5
        5 tenths | 5
        5 dozens | 5
        5 docenas | 5
        5 thousands | 5
        5k | 5
        5K | 5
        5M | 5
        5 bn | 5
        5 squared | 5
        nicht 5 | 5
        pas 5 | 5
        moins 5 | 5
        menos de 5 | 5
        не 5 | 5
        5ではない | 5
        5 이상 | 5
        5以上 | 5
        负5 | 5
        5 blorp | 5
        up to 5 | 5
        less than 5 | 5
        5 or more | 5
        5 and more | 5
        5 bilhões | 5
        5 millionths | 5
        5 and a half | 5
        5 perhaps | 5
        double 5 | 5
        I doubt it is 5 | 5
        Maybe is 5 | 5
        It isn't 5 | 5
        5? | 5
        x > 5 | 5
        \frac12 Millionen | \frac12
        \sqrt2 \text{ nicht} | \sqrt2
        不是 x+1 | x+1
        not (1, 2) | (1, 2)
        more than 5 | 5 | How many more has Jo than Al?
        5 MM | 5
        not 5 | 5 | Which is not even?
        5 Millionen | 5 | Die Stadt hat 3 Millionen Einwohner. Wie viele Parks hat sie?
        nicht 5 | 5 | Was ist nicht gerade?
        不是5 | 5 | 哪个不是偶数
        20% decrease | 20% increase | Is it an increase or a decrease?
    """,
    "a percent sign counts": r"""
        0.5% | 0.5
        0.25 percent | 0.25
        0.5 | 0.5%
        \frac12\% | \frac12
        1% | 1
        0.05% | 5%
        50% | 0.5%
        5‰ | 5%
        50% | 0.5 | What percent of them are red?
    """,
    "a list keeps its members": r"""
        1100 | (1,100)
        1,1,2 | 1,2,2
        201 | 1 200
        1,2 | 1,2,2
        2 | 2, 2
        2 | 2, 5
        (1,100) | 1100
        2500 | [2,500]
        1200 | \{1,200\}
        1, 200 | 1200
        12 | 1, 2
        3 | 1 2
        1,2,3,4 | 1,2,3
        (100, 1) | (1,100)
        [3, 2, 1] | [1, 2, 3]
        (3, 4) | (3, 4]
        3, 4 | [3, 4]
        x=2, y=1 | x=1, y=2
        2, 1 | x=1, y=2
        y=1, x=2 | (1, 2)
        y = 5 | x = 5
        5,0 | 0,5
        1 + \sqrt2 | 1 \pm \sqrt2
        3, 1, 2 | 1, 2, 3 | Sort 3, 1, 2.
        x < 1 and x > 3 | x < 1 or x > 3
        x \ge 3 | x > 3
        x < 3 | (3, \infty)
        \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix} | \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}
    """,
    "a hedge is no answer": r"""
        $x_1=\boxed{2}$ or $x_2=\boxed{5}$ | 5
        $x_{1} = \boxed{2}$, $x_{2} = \boxed{5}$ | 5
        \(a_1=\boxed{2}\) and \(a_2=\boxed{5}\) | 5
        $\theta=\boxed{2}$ or $\theta=\boxed{5}$ | 5
        x₁ = \boxed{2} oder x₂ = \boxed{5} | 5
        \boxed{2} 或 \boxed{5} | 5
        \boxed{2} if n is even and \boxed{5} if n is odd | 5
        \boxed{2}. Or it could also be \boxed{5} | 5
        $x_1 = 2$ or $x_2 = \boxed{5}$ | 5
        $x_1 = \boxed{5}$ or $x_2 = 2$ | 5
        x_1 = 2 or x_2 = 5 | 5
        It is not \boxed{5} | 5
        5 (or 6) | 5
        5 (6) | 5
        4 = 5 | 5
        5, because of this, or maybe 6 | 5
    """,
    "near is not equal": r"""
        0.333 | 1/3
        3.14 | \pi
        0.500001 | 1/2
        2^{-100} | 2^{-101}
        2^{200} + 1 | 2^{200}
        10^{-20}x | 2*10^{-20}x
        1.0000001 | 1.0000002
        0.\overline{3} | 0.3
        2 1/2 | 1
        \frac{1}{0} | \frac{2}{0}
        -\infty | \infty
    """,
}
RIGHT = {
    "ordinary replies": r"""
        The answer is $18. | 18
        18 dollars | 18
        3 bolts in total | 3
        x = 5 | 5
        5 = x | 5
        **42** | 42
        **42** apples | 42
        There are **42** apples. | 42
        \boxed{5\text{ cm}} | 5
        \boxed{5\,\mathrm{m/s^2}} | 5
        \boxed{12 \text{ square units}} | 12
        \boxed{\textbf{42}} | 42
        \boxed{\mathbf{\frac{1}{2}}} | 0.5
        Janet makes $18 every day at the farmers' market. | 18
        In total, she has 18 eggs left. | 18
        The final answer is $18$. I hope it is correct. | 18
        18, because 9 * 2 = 18 | 18
        9 * $2 = $18 | 18
        Total = 18 | 18
        a + b = 18 | 18
        \angle ABC = 30^\circ | 30
        f(2) = 7 | 7
        $18.00 | 18
        -$5 | -5
        US$18 | 18
        18 USD | 18
        12 widgets | 12
        3 pillows | 3
        4 booths | 4
        1 apple | 1
        7 sheep | 7
        5 years old | 5
        5 more apples | 5
        18 (dollars) | 18
        5 ft tall | 5
        20 °C | 20
        10 N | 10
        5th | 5
        5个 | 5
        approximately 3.14 | 3.14
        \frac{10}{3} \approx 3.33 | 3.33
        x \approx 3.33 | 3.33
        \sqrt{2} \approx 1.41 | \sqrt2
        1/2 (0.5) | 0.5
        50% (or 1/2) | 0.5
        1.5 million | 1,500,000
        5万 | 50000
        The answer is Evelyn. | \text{Evelyn}
        an ellipse | \text{ellipse}
        C | \text{(C)}
        (c) | C
        5 chocolate truffles | 5 | How many chocolate truffles are left?
        Jo is 5 years older than Al | 5 | How much older is Jo than Al?
        So 2x = 10, or x = \boxed{5} | 5
        First \boxed{4}, but that is off, so \boxed{5} | 5
        \boxed{0.5}, or 50% | 0.5
        \boxed{25}\% | 25
        \boxed{3} in total | 3 cm
        $\boxed{15}$ cm$^2$ in all | 15 cm^2
        \boxed{60} miles per hour | 60 mph
        \boxed{4} square numbers | 4
        \boxed{4} two-digit numbers | 4
        \boxed{5} million | 5,000,000
        \boxed{5} million | 5 | How many million people live there?
        3/2 | 1\frac{1}{2}, \frac{3}{2}
        20% decrease | 20 | What is the percent decrease?
        5 Äpfel | 5 | Wie viele Äpfel hat Tom?
        5个苹果 | 5 | 小明有8个苹果 吃了3个 还剩几个
        5 яблок | 5 | Сколько яблок осталось?
        3 dozen | 3 | How many dozens of eggs does she buy?
        0,5 | 0.5 | Was ist die Hälfte von eins?
    """,
    "the gold's unit, in any spelling or left out": r"""
        5 | 5 cm
        5 | 5cm
        5 | 5 m
        5 centimeters | 5\text{ cm}
        5cm | 5 cm
        5m | 5 m
        5 meters | 5m
        15 square centimetres | 15\mbox{ cm}^2
        15 cm² | 15 cm^2
        864 | 864 \mbox{ inches}^2
        60 miles per hour | 60 mph
        60 km an hour | 60 km/h
        9.8 m/s² | 9.8 \text{ m/s}^2
        18 dollars | \$18
        $18 a day | $18
        30 degrees | 30^\circ
        20 degrees Celsius | 20°C
        5 apple | 5 apples
        5 | 5 apples
        5 April | April 5
        April 5th | April 5
        a 20% increase | 20% increase
        an increase of 20% | 20% increase
        2 hrs and 30 min | 2 hours 30 minutes
        2\sqrt{3} cm | 2\sqrt3
        2\sqrt{3} \text{ m} | 2\sqrt3
        52 | 52_8
        52_{8} | 52_8
        5000000 | 5 million
    """,
    "a gold or a question that wants an expression": r"""
        2ba | 2ab
        3c + 2a | 2a+3c
        (2m)^2 | 4m^2
        m \cdot 2 | 2m
        2m | m + m
        \frac{\pi h r^2}{3} | \frac{1}{3}\pi r^2 h
        at + u | u + at
        ba | ab
        da - cb | ad - bc
        \gamma*2 | 2\gamma
        13 \times 12 | 12 * 13
        156 | 12 * 13
        1024 | 2^{10}
        5 * 2^3 | 2^3 \cdot 5
        3*5+7 | 22 | Using 3, 5 and 7, write an expression that equals 22.
        2^3 \cdot 5 | 40 | Write 40 as a product of primes.
        2x + 3 | y = 2x + 3
        2x - y + 3 = 0 | y = 2x + 3
        y = 3 + 2x | 2x + 3
        -5x + 7y = 4 | 5x - 7y + 4 = 0
        (b+2)(a+5) | (a+5)(b+2)
        \frac{1}{\sqrt3} | \frac{\sqrt{3}}{3}
        \frac{\cos x}{\sin x} | \cot x
        9i + 6 | 6+9i
        The derivative is 2x + 1. | 1 + 2x
        2x = 10 | 10 | If x is 5, what is 2x?
    """,
    "maths as people type it": r"""
        √2 | \sqrt{2}
        sqrt(2) | \sqrt{2}
        2*pi | 2\pi
        ½ | 0.5
        2.5 | 2 1/2
        0.\overline{3} | 1/3
        2√3 | \sqrt{12}
        √12 | 2\sqrt3
        √(x+1) | \sqrt{1+x}
        sqrt(3)/2 | \frac{\sqrt3}{2}
        (1+sqrt(5))/2 | \frac{1+\sqrt5}{2}
        ∛2 | 2^{1/3}
        3π/4 | \frac{3\pi}{4}
        2pi | 2\pi
        x² + 1 | 1 + x^2
        x**2 + 1 | x^2+1
        e^(2x) | e^{2x}
        2^-1 | \frac{1}{2^1}
        ln(2) | \ln 2
        sin(x) | \sin x
        2½ | 5/2
        1¾ | 1.75
        -2 1/2 | -2.5
        1.8 | 1\frac{4}{5}
        0.1\overline{6} | \frac16
        0.(142857) | 1/7
        1/3 | 0.3333333333
        0.333... | 1/3
        0.1666… | 1/6
        0.3̅ | 1/3
        abs(x) + 1 | 1 + |x|
        cbrt(2) | \sqrt[3]{2}
        2 Pi | 2\pi
        -oo | -\infty
        1.414214 | \sqrt2
        3×10⁸ | 300000000
        3 x 10^8 | 3e8
        −5 | -5
        inf | \infty
        (-∞, 2) U (3, ∞) | (3,\infty) \cup (-\infty, 2)
        x <= 3 | 3 \geq x
        0.5x | \frac{x}{2}
        3:4 | \frac34
    """,
    "spacing, case and punctuation": r"""
        (1, 100) | (1,100)
        \boxed{2 500} | 2500
        3:30 pm | 3:30 PM
        42。 | 42
        42！ | 42
        [42] | 42
        1'000 | 1000
        \boxed{\ 18\ } | 18
        ４２ | 42
        ٤٢ | 42
        1 200 | 1,200
        1\,000\,000 | 1000000
        10080 | 10,\!080
        0{,}5 | 0.5
        3:30 p.m. | 3:30PM
        3:00 pm | 3 PM
        09:05 | 9:05
        4:30 PM | 4:30\text{ p.m.}
        6 | 6^{\text{th}}
        2024-3-5 | 2024-03-05
        10 to 20 | 10-20
        10 – 20 | 10-20
        march 5 2024 | March 5, 2024
        iv | IV
        B C D | BCD
        Yes! | YES
        \left( 3, \dfrac{\pi}{2} \right) | (3,\frac\pi2)
        (1,000, 2,000) | (1000, 2000)
        北京。 | 北京
    """,
    "a percentage and its fraction": r"""
        1/4 | 25%
        0.25 | 25\%
        25 | 25%
        25 percent | 0.25
        12.5% | \frac18
        12.5% | 12.5
        33 1/3% | 1/3
        150% | 1.5
        0.005 | 0.5%
        0.5% | 0.5 | What percent of them are red?
    """,
    "a whole list": r"""
        $x_1=\boxed{2}$ and $x_2=\boxed{5}$ | 2, 5
        $x_1=\boxed{5}$ or $x_2=\boxed{2}$ | 2, 5
        \boxed{2}, \boxed{1} and \boxed{2} | 1,2,2
        x_1 = 2, x_2 = 5 | 2, 5
        The solutions are x = 5 and x = 2. | 2, 5
        2, 1, 2 | 1,2,2
        A and C | \text{C, A}
        1, -2 | -2,1
        \{2, 1\} | 1, 2
        2, 1 | \{1, 2\}
        \pm 3 | -3, 3
        1 - \sqrt{19}, 1 + \sqrt{19} | 1 \pm \sqrt{19}
        -2, 1+\sqrt5, 1-\sqrt5 | \{1\pm\sqrt{5},-2\}
        y = 2, x = 1 | x=1, y=2
        (1, 2) | x=1, y=2
        x = 1, y = 2 | (1, 2)
        (x, y) = (1, 2) | (1, 2)
        (1.5, -13) | \left( \frac{3}{2}, -13 \right)
        (3, 4), (1, 2) | (1,2), (3,4)
        [-2, 7] | x \in [-2,7]
        -2 \le x \le 7 | x \in [-2,7]
        x > 2 | (2,\infty)
        x < 2 or x > 3 | (-\infty, 2) \cup (3, \infty)
        (-2, -14, -7) | \begin{pmatrix} -2 \\ -14 \\ -7 \end{pmatrix}
        \begin{bmatrix} 0.5 & 2 \\ 3 & 4 \end{bmatrix} | \begin{pmatrix} 1/2 & 2 \\ 3 & 4 \end{pmatrix}
    """,
}


def cases(tables):
    lines = [(kind, line.strip()) for kind, table in tables.items() for line in table.strip().splitlines()]
    return [pytest.param(*[*line.split(" | "), ""][:3], id=f"{kind}: {line}") for kind, line in lines]


def response(answer):
    return answer if r"\boxed" in answer else f"Answer: {answer}"


@pytest.mark.parametrize(("answer", "gold", "question"), cases(WRONG))
def test_wrong(answer, gold, question):
    assert not verify_math(response(answer), gold, question)
    assert verify_math(response(gold), gold, question)


@pytest.mark.parametrize(("answer", "gold", "question"), cases(RIGHT))
def test_right(answer, gold, question):
    assert verify_math(response(answer), gold, question)
    assert gold == "-2,1" or gold_problem(gold, question) is None


@pytest.mark.parametrize("joint", ["\n", "$$\n$$", "$$\nand\n$$", "$$\n\nor\n\n$$"])
def test_boxes_on_lines_of_their_own_are_a_list(joint):
    both = rf"$$x_1 = \boxed{{2}}{joint}x_2 = \boxed{{5}}$$"
    assert verify_math(both, "2, 5") and not verify_math(both, "5")


@pytest.mark.parametrize(
    "gold", ["0,5", "1.234,5", "3,14", "-2,5", "12,5 %", "2,5 kg", "0,500", "1234,567", "1,00,000"]
)
def test_a_gold_whose_comma_could_be_a_decimal_point_is_refused(gold):
    assert "decimal point" in gold_problem(gold)


def test_a_comma_that_can_be_only_one_thing_is_read():
    assert [gold for gold in ("1,200", "1,234.5", "0, 5", "1,2,2", "(0,5)", "1,-2") if gold_problem(gold)] == []
    assert gold_problem("-2,1", "Enter all the roots, separated by commas.") is None


@pytest.mark.parametrize("gold", ["", r"\frac{", "x +", "(" * 400, "see the proof that is given in the text " * 3])
def test_a_gold_that_is_no_maths_is_refused(gold):
    assert gold_problem(gold) == "cannot be read as maths"


PIECES = ["1,", "1/", "1.1", "m/", "x=", "(1,", "**", r"\text{", r"\frac", r"\boxed{", "Answer:"]
PIECES += ["<|channel|>", "<|start|>assistant", "<think>"]
PIECES += [*"({ 1,$*√^_.«²½%é\n\\", "1 ", "a ", "m ", " or", "cm ", "5 m ", "(a ", r"\boxed{1} "]


@pytest.mark.parametrize("piece", PIECES)
def test_a_hostile_reply_is_judged_quickly(piece):
    run = piece * (990 // len(piece))
    start = time.process_time()
    for reply in (f"Answer: {run}", f"Answer: 4 {run}", f"Answer: {run}4x", rf"\boxed{{4}}{run}", piece * 100_000):
        assert not verify_math(reply, "7 cm", run)
    assert time.process_time() - start < 3
