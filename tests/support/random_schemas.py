"""Random JSON Schemas whose values are short."""

_NESTED = ["object", "object", "array", "anyOf"]
_PLAIN = ["string", "pattern", "enum", "integer", "boolean", "null"]


def random_schema(random, depth=0):
    kind = random.choice([_NESTED, _NESTED + _PLAIN, _PLAIN][depth])
    low = random.randint(-50, 50)
    match kind:
        case "object":
            names = random.sample(
                ["name", "age", "città", 'a "b"', "$ref", "語"], random.randint(0, 3)
            )
            return {
                "type": "object",
                "properties": {name: random_schema(random, depth + 1) for name in names},
                "required": names[: random.randint(0, 3)],
                "additionalProperties": False,
            }
        case "array":
            items = random_schema(random, depth + 1)
            return {
                "type": "array",
                "items": items,
                "minItems": random.randint(0, 2),
                "maxItems": 2,
            }
        case "anyOf":
            return {"anyOf": [random_schema(random, depth + 1) for _ in range(2)]}
        case "string":
            return {"type": "string", "minLength": random.randint(0, 3), "maxLength": 6}
        case "pattern":
            return {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}
        case "enum":
            return {"enum": random.sample(["🙂", "<|end|>", "</think>", "a\nb", 1.5, None], 2)}
        case "integer":
            return {"type": "integer", "minimum": low, "maximum": low + random.randint(0, 99)}
    return {"type": kind}
