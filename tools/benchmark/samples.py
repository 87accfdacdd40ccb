"""Real text and photographs, since a quantized model's error on noise says little."""

import torch

SENTENCES = (
    "The ferry leaves the harbor at seven, unless fog keeps the pilots from seeing the buoys.",
    "Bread dough rises faster in a warm kitchen, but a cold night gives it more flavor.",
    "Our train was late, so we missed the last bus and walked home along the river.",
    "A heat pump moves warmth from the outside air into a house, even in winter.",
    "The library lends tools as well as books, and its ladder is booked until March.",
    "Bees tell each other where the flowers are by dancing on the comb in the dark.",
    "She saved a tenth of her wages for six years and then opened a bicycle shop.",
    "If the printer jams again, open the rear door and pull the sheet out slowly.",
    "The moon always shows us the same face, because it turns once in each orbit.",
    "Tomatoes need deep watering twice a week, and a stake before they start to lean.",
    "The goalkeeper stopped two penalties, and the visitors won the cup for the first time.",
    "A doctor listened to his chest, ordered an X-ray, and told him to rest for a week.",
    "Most of the town's old houses were rebuilt in brick after the second great fire.",
    "To reset your password, follow the link that we sent to your address this morning.",
    "The orchestra tuned to the oboe while the last of the audience found their seats.",
    "Higher interest rates make loans dearer, which tends to slow the rise in prices.",
)


def passages(count: int, seed: int, longest: int) -> list[str]:
    """Each has from one to `longest` sentences."""
    generator = torch.Generator().manual_seed(seed)
    orders = (torch.randperm(len(SENTENCES), generator=generator) for _ in range(count))
    return [
        " ".join(SENTENCES[i] for i in order[: 1 + row % longest])
        for row, order in enumerate(orders)
    ]


def photograph(seed: int) -> torch.Tensor:
    """A random crop of one of scikit-learn's photographs, normalized as for ImageNet."""
    from sklearn.datasets import load_sample_image
    from torchvision.transforms.v2 import functional

    pixels = torch.tensor(load_sample_image(("china.jpg", "flower.jpg")[seed % 2]))
    generator = torch.Generator().manual_seed(seed)
    side = int(torch.randint(224, len(pixels), (), generator=generator))
    top, left = (int(torch.randint(n - side, (), generator=generator)) for n in pixels.shape[:2])
    crop = functional.resized_crop(pixels.permute(2, 0, 1), top, left, side, side, [224, 224])
    image: torch.Tensor = functional.normalize(
        crop / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    )
    return image[None].contiguous()
