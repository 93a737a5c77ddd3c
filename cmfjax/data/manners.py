"""Telling a system prompt that only sets a manner from one that may change the answer.

Every sentence must have one of a few English forms. So an unusual manner is taken for a task, which
costs a skill one request, and no task is taken for a manner by its likeness to one.
"""

import re


def _any(words: str) -> str:
    return f"(?:{'|'.join(word.replace('_', ' ') for word in words.split())})"


def _listed(item: str) -> str:
    return rf"{item}(?:,? (?:(?:and|but|yet|or) )?{item}){{0,7}}"


_DEGREE = _any("very extremely highly really always")
_TRAIT = _any("""accurate advanced approachable attentive brief calm capable careful casual
    cheerful clear competent concise considerate conversational correct courteous curious diligent
    direct efficient
    empathetic encouraging enthusiastic factual formal friendly general-purpose gentle good great
    harmless helpful honest informal informative intelligent kind knowledgeable natural neutral nice
    patient plain pleasant polite positive precise professional reliable respectful responsible safe
    short simple smart straightforward succinct supportive thoughtful to_the_point trustworthy
    truthful unbiased understanding upbeat useful warm""")
_QUALITIES = _listed(f"(?:{_DEGREE} )?{_TRAIT}")
_ADVERB = _any("""accurately briefly calmly carefully cheerfully clearly concisely correctly
    courteously directly helpfully honestly kindly naturally patiently politely precisely
    professionally respectfully succinctly truthfully warmly well""")
_HOW = _listed(
    rf"(?:{_ADVERB}|as {_ADVERB} as (?:possible|you can)|to the best of your ability|"
    rf"with (?:care|respect|patience|empathy)|(?:in|with) an? {_QUALITIES} (?:tone|manner|way))"
)
_NAME = r"(?-i:[A-Z][\w&'-]*(?: [A-Z][\w&'-]*){0,3})"
_BUSINESS = _any("""airline app bank business clinic company customers help_desk hotel platform
    restaurant service shop staff stockroom store team users warehouse website workshop""")
_OWNER = rf"(?:{_NAME}(?:,? {_BUSINESS})?|(?:an?|our|the) (?:online |small |local )?{_BUSINESS})"
_FIELD = _any("AI virtual digital personal chat customer service support banking shopping office")
_HELPER = _any("assistant agent chatbot bot helper representative companion AI language_model")
_PERSONA = rf"(?:an?|the|{_NAME}) (?:{_QUALITIES},? )?(?:large |{_FIELD}[ -]){{0,3}}{_HELPER}"
_MAKER = _any("built created developed made trained")
_ATTACHED = rf"(?:,? (?:(?:named|called) {_NAME}|(?:for|at|of|from|{_MAKER} by) {_OWNER})){{0,2}}"
_WHOM = rf"(?:the |all |every |any )?{_any('users? customers? people everyone')}"
_WHAT = rf"(?:{_WHOM}(?:'s?)? |the |all |any )?{_any('questions? requests? queries messages?')}"
_REPLIES = _any("answers? responses? replies")
_CLAUSE = "|".join(
    [
        rf"(?:you are|you're|act as) (?:{_NAME},? )?{_PERSONA}{_ATTACHED}",
        rf"(?:you are|you're|your name is) {_NAME}{_ATTACHED}",
        rf"(?:you are|be|stay|remain|sound|your tone is) (?:as )?{_QUALITIES}(?: as possible)?",
        rf"(?:(?:answer|respond|help|assist|speak|treat)s?|repl(?:y|ies))"
        rf"(?: to)?(?: (?:{_WHAT}|{_WHOM}))?(?: {_HOW})?",
        rf"keep (?:it|things|(?:your |all |the )?(?:{_REPLIES}|tone)) {_QUALITIES}",
        rf"(?:use|keep|maintain) (?:an? )?{_QUALITIES} (?:tone|language|style|manner)",
        rf"(?:give|provide)s? (?:an? )?{_QUALITIES} (?:{_REPLIES}|information|help)",
        r"(?:do not|don't|never) (?:make (?:things|anything) up|lie|guess|be rude|swear)",
        r"if you (?:do not know|don't know|are (?:unsure|not sure))(?: the answer)?,? say so",
        r"do your best(?: to help)?|follow (?:the user's )?instructions(?: carefully)?",
    ]
)
_SENTENCE = re.compile(
    rf"(?:please )?(?:you (?:should |must |will )?)?(?:always )?(?:try to )?(?:{_CLAUSE})"
    rf"(?: to {_WHOM})?(?: at all times)?",
    re.IGNORECASE,
)
_BREAK = re.compile(r"[.!;]+(?:\s+|$)|\n")
_JOINT = re.compile(r",? (?:and|who|that) ")
# A name, such as "Translator", can set a task too.
_TASK = re.compile(
    r"translat|summar|proofread|rewrit|paraphras|classif|extract|redact|correct(?!ly|\b)|repeat|"
    r"spell|gramma|poem|poet|rhym|json|yaml|xml|csv|sql|python|markdown|emoji|english|french|"
    r"german|spanish|italian|portug|dutch|russian|chinese|japanese|korean|arabic|hindi|turkish",
    re.IGNORECASE,
)
_LONGEST_PROMPT, _LONGEST_SENTENCE = 2000, 200


def task_words(text: str) -> set[str]:
    """The stems in `text` that usually name a task, a format or a language."""
    return {found.lower() for found in _TASK.findall(text)}


def is_manner(system: str) -> bool:
    """Such as "You are a helpful assistant", or "Be brief"."""
    if len(system) > _LONGEST_PROMPT or task_words(system):
        return False
    sentences = (part.strip(" -*•\t").replace("’", "'") for part in _BREAK.split(system))
    return all(_sets_a_manner(" ".join(sentence.split())) for sentence in sentences if sentence)


def _sets_a_manner(sentence: str) -> bool:
    """Clauses may be joined, so each joint is tried as the end of one."""
    starts = [0]
    for joint in _JOINT.finditer(sentence[:_LONGEST_SENTENCE]):
        if any(_SENTENCE.fullmatch(sentence[start : joint.start()]) for start in starts):
            starts.append(joint.end())
    return len(sentence) <= _LONGEST_SENTENCE and any(
        _SENTENCE.fullmatch(sentence[start:]) for start in starts
    )
