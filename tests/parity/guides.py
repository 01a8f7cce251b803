"""Small models with the structure of those in Keras's guides. They need the TensorFlow backend.

The first six have a `train_step` of their own. Batches have 16 rows, and the last one has 11.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, optimizers

from tests.parity.models import compiled
from tests.parity.oracle import Case
from tfdist.survival import DeepHit, DeepHitLoss

ROWS, SIDE, LATENT, CLASSES, VOCABULARY, LENGTH = 43, 8, 4, 3, 20, 8
IMAGE = (SIDE, SIDE, 3)
RANDOM = np.random.default_rng(0)
IMAGES, OTHER_IMAGES = RANDOM.uniform(size=(2, ROWS, *IMAGE)).astype("float32")
LABELS = RANDOM.integers(0, CLASSES, ROWS)
TEXT = RANDOM.integers(1, VOCABULARY, (ROWS, LENGTH + 1)).astype("int32")
PADDED = TEXT[:, :-1] * (np.arange(LENGTH) < RANDOM.integers(1, LENGTH + 1, (ROWS, 1)))
COVARIATES = RANDOM.normal(size=(ROWS, 12)).astype("float32")
SURVIVAL = np.column_stack([RANDOM.integers(0, 6, ROWS), RANDOM.integers(0, 3, ROWS)])


def sgd(learning_rate=0.01):
    """Adam would turn the rounding of a gradient near zero into a step of full size."""
    return optimizers.SGD(learning_rate, momentum=0.9)


def crossentropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def image_encoder(outputs, *middle, width=8):
    """Two strided convolutions and a Dense layer."""
    return keras.Sequential(
        [
            keras.Input(IMAGE),
            layers.Conv2D(width, 3, 2, "same"),
            layers.LeakyReLU(0.2),
            *middle,
            layers.Conv2D(2 * width, 3, 2, "same"),
            layers.LeakyReLU(0.2),
            layers.Flatten(),
            layers.Dense(outputs),
        ]
    )


def image_decoder(*middle):
    return keras.Sequential(
        [
            keras.Input((LATENT,)),
            layers.Dense(2 * 2 * 16),
            layers.Reshape((2, 2, 16)),
            layers.Conv2DTranspose(8, 4, 2, "same", use_bias=not middle),
            *middle,
            layers.LeakyReLU(0.2),
            layers.Conv2DTranspose(8, 4, 2, "same"),
            layers.LeakyReLU(0.2),
            layers.Conv2D(3, 3, padding="same", activation="sigmoid"),
        ]
    )


def descend(optimizer, tape, loss, weights):
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


class Tracking(keras.Model):
    """A model that keeps a running mean under each of the names."""

    def __init__(self, *names):
        super().__init__()
        self.trackers = [keras.metrics.Mean(name=name) for name in names]

    @property
    def metrics(self):
        return self.trackers

    def track(self, *values):
        for tracker, value in zip(self.trackers, values, strict=True):
            tracker.update_state(value)
        return {metric.name: metric.result() for metric in self.metrics}


class Reparameterize(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(11)

    def call(self, mean, log_variance):
        shape = ops.shape(mean)[0], ops.shape(mean)[1]
        return mean + ops.exp(log_variance / 2) * keras.random.normal(shape, seed=self.seeds)


class VAE(Tracking):
    def __init__(self):
        super().__init__("loss", "reconstruction", "divergence")
        images = keras.Input(IMAGE)
        hidden = layers.ReLU()(image_encoder(16)(images))
        mean, log_variance = layers.Dense(LATENT)(hidden), layers.Dense(LATENT)(hidden)
        code = Reparameterize()(mean, log_variance)
        self.encoder = keras.Model(images, [mean, log_variance, code])
        self.decoder = image_decoder()

    def train_step(self, images):
        with tf.GradientTape() as tape:
            mean, log_variance, code = self.encoder(images)
            by_pixel = keras.losses.binary_crossentropy(images, self.decoder(code))
            # Scaled to about 1, where float32 can show a difference of 1e-5.
            reconstruction = ops.mean(ops.sum(by_pixel, axis=(1, 2))) / SIDE**2
            by_unit = (ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / 2
            divergence = ops.mean(ops.sum(by_unit, axis=1))
            loss = reconstruction + divergence
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return self.track(loss, reconstruction, divergence)


class Adversarial(Tracking):
    def __init__(self, generator, discriminator):
        super().__init__("d_loss", "g_loss")
        self.generator, self.discriminator = generator, discriminator
        self.seeds = keras.random.SeedGenerator(12)

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def draw_codes(self, rows):
        return keras.random.normal((rows, LATENT), seed=self.seeds)


class DCGAN(Adversarial):
    def __init__(self):
        super().__init__(image_decoder(), image_encoder(1))
        self.loss_fn = keras.losses.BinaryCrossentropy(from_logits=True)

    def train_step(self, real):
        rows = tf.shape(real)[0]
        both = ops.concatenate([self.generator(self.draw_codes(rows)), real], axis=0)
        is_fake = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))], axis=0)
        is_fake += 0.05 * keras.random.uniform(tf.shape(is_fake), seed=self.seeds)
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(is_fake, self.discriminator(both))
        descend(self.d_optimizer, tape, d_loss, self.discriminator.trainable_weights)

        codes = self.draw_codes(rows)
        with tf.GradientTape() as tape:
            verdicts = self.discriminator(self.generator(codes))
            g_loss = self.loss_fn(ops.zeros((rows, 1)), verdicts)
        descend(self.g_optimizer, tape, g_loss, self.generator.trainable_weights)
        return self.track(d_loss, g_loss)


class WGAN(Adversarial):
    CRITIC_STEPS = 2

    def __init__(self):
        generator = image_decoder(layers.BatchNormalization())
        super().__init__(generator, image_encoder(1, layers.Dropout(0.3)))

    def gradient_penalty(self, rows, real, fake):
        between = real + keras.random.uniform((rows, 1, 1, 1), seed=self.seeds) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.discriminator(between, training=True)
        (slopes,) = tape.gradient(scores, [between])
        norms = tf.sqrt(tf.reduce_sum(tf.square(slopes), axis=[1, 2, 3]))
        return tf.reduce_mean((norms - 1.0) ** 2)

    def train_step(self, real):
        rows, critic = tf.shape(real)[0], self.discriminator
        for _ in range(self.CRITIC_STEPS):
            codes = self.draw_codes(rows)
            with tf.GradientTape() as tape:
                fake = self.generator(codes, training=True)
                d_loss = tf.reduce_mean(critic(fake, training=True))
                d_loss -= tf.reduce_mean(critic(real, training=True))
                d_loss += 10.0 * self.gradient_penalty(rows, real, fake)
            descend(self.d_optimizer, tape, d_loss, critic.trainable_variables)

        codes = self.draw_codes(rows)
        with tf.GradientTape() as tape:
            fake = self.generator(codes, training=True)
            g_loss = -tf.reduce_mean(critic(fake, training=True))
        descend(self.g_optimizer, tape, g_loss, self.generator.trainable_variables)
        return self.track(d_loss, g_loss)


def denoiser():
    """A U-Net of one level that is told how much noise the image holds."""

    def sinusoids(variance):
        angles = variance * ops.exp(ops.linspace(0.0, 3.0, 2))
        return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=3)

    def residual(x, width):
        shortcut = x if x.shape[3] == width else layers.Conv2D(width, 1)(x)
        x = layers.BatchNormalization(center=False, scale=False)(x)
        return layers.Add()([shortcut, layers.Conv2D(width, 3, 1, "same", activation="swish")(x)])

    images, variances = keras.Input(IMAGE), keras.Input((1, 1, 1))
    level = layers.UpSampling2D(SIDE)(layers.Lambda(sinusoids, output_shape=(1, 1, 4))(variances))
    skip = residual(layers.Concatenate()([layers.Conv2D(4, 1)(images), level]), 8)
    x = residual(layers.AveragePooling2D(2)(skip), 12)
    x = layers.UpSampling2D(2, interpolation="bilinear")(x)
    x = residual(layers.Concatenate()([x, skip]), 8)
    return keras.Model([images, variances], layers.Conv2D(3, 1)(x))


class Diffusion(Tracking):
    def __init__(self):
        super().__init__("noise_loss", "image_loss")
        self.normalizer = layers.Normalization(mean=0.5, variance=1 / 12)
        self.normalizer.build((None, *IMAGE))
        self.network = denoiser()
        self.averaged = keras.models.clone_model(self.network, clone_function=_clone_layer)
        self.seeds = keras.random.SeedGenerator(13)

    def train_step(self, images):
        images, rows = self.normalizer(images, training=True), ops.shape(images)[0]
        noise = keras.random.normal((rows, *IMAGE), seed=self.seeds)
        times = keras.random.uniform((rows, 1, 1, 1), seed=self.seeds)
        first, last = ops.arccos(0.95), ops.arccos(0.2)
        angles = first + times * (last - first)
        signal_rates, noise_rates = ops.cos(angles), ops.sin(angles)
        noisy = signal_rates * images + noise_rates * noise
        with tf.GradientTape() as tape:
            guess = self.network([noisy, noise_rates**2], training=True)
            noise_loss = self.loss(noise, guess)
            image_loss = self.loss(images, (noisy - noise_rates * guess) / signal_rates)
        descend(self.optimizer, tape, noise_loss, self.network.trainable_weights)
        for weight, average in zip(self.network.weights, self.averaged.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        return self.track(noise_loss, image_loss)


def _clone_layer(layer):
    """A Lambda has no weights, and its config cannot name a local function."""
    return (
        layer if isinstance(layer, layers.Lambda) else type(layer).from_config(layer.get_config())
    )


class ColourJitter(layers.Layer):
    def __init__(self, strength):
        super().__init__()
        self.strength, self.seeds = strength, keras.random.SeedGenerator(14)

    def call(self, images, training=True):
        if not training:
            return images
        shape = ops.shape(images)[0], 1, 3, 3
        jitter = keras.random.uniform(shape, -self.strength, self.strength, seed=self.seeds)
        return ops.clip(ops.matmul(images, ops.eye(3) + jitter), 0, 1)


def augmenter(strength):
    moves = [layers.RandomFlip("horizontal"), layers.RandomTranslation(strength, strength)]
    return keras.Sequential([keras.Input(IMAGE), *moves, ColourJitter(strength)])


class SimCLR(Tracking):
    def __init__(self):
        super().__init__("c_loss", "p_loss")
        self.strong, self.weak = augmenter(0.25), augmenter(0.1)
        self.encoder = image_encoder(16, width=16)
        self.head = keras.Sequential(
            [keras.Input((16,)), layers.Dense(16, "relu"), layers.Dense(8)]
        )
        self.probe = keras.Sequential([keras.Input((16,)), layers.Dense(CLASSES)])

    def compile(self, contrastive_optimizer, probe_optimizer):
        super().compile()
        self.contrastive_optimizer, self.probe_optimizer = contrastive_optimizer, probe_optimizer
        self.probe_loss = crossentropy()
        self.contrastive_accuracy = keras.metrics.SparseCategoricalAccuracy(name="c_acc")
        self.probe_accuracy = keras.metrics.SparseCategoricalAccuracy(name="p_acc")

    @property
    def metrics(self):
        return [*self.trackers, self.contrastive_accuracy, self.probe_accuracy]

    def contrast(self, first, second):
        """Each view must pick out the other view of its own image."""
        similarities = ops.normalize(first, 1) @ ops.transpose(ops.normalize(second, 1)) / 0.5
        partners, losses = ops.arange(ops.shape(first)[0]), []
        for logits in (similarities, ops.transpose(similarities)):
            self.contrastive_accuracy.update_state(partners, logits)
            losses.append(keras.losses.sparse_categorical_crossentropy(partners, logits, True))
        return sum(losses) / 2

    def train_step(self, data):
        (unlabelled, labelled), labels = data
        images = ops.concatenate([unlabelled, labelled], axis=0)
        views = [self.strong(images, training=True) for _ in range(2)]
        with tf.GradientTape() as tape:
            features = [self.encoder(view, training=True) for view in views]
            c_loss = self.contrast(*(self.head(each, training=True) for each in features))
        weights = self.encoder.trainable_weights + self.head.trainable_weights
        descend(self.contrastive_optimizer, tape, c_loss, weights)

        view = self.weak(labelled, training=True)
        with tf.GradientTape() as tape:
            logits = self.probe(self.encoder(view, training=False), training=True)
            p_loss = self.probe_loss(labels, logits)
        descend(self.probe_optimizer, tape, p_loss, self.probe.trainable_weights)
        self.probe_accuracy.update_state(labels, logits)
        return self.track(c_loss, p_loss)


class Distiller(keras.Model):
    TEMPERATURE = 3.0

    def __init__(self):
        super().__init__()
        self.teacher, self.student = image_encoder(CLASSES, width=16), image_encoder(CLASSES)
        self.hard_loss, self.soft_loss = crossentropy(), keras.losses.KLDivergence()

    def call(self, images):
        return self.student(images)

    def train_step(self, data):
        images, labels = data
        taught = ops.softmax(self.teacher(images, training=False) / self.TEMPERATURE)
        with tf.GradientTape() as tape:
            logits = self.student(images, training=True)
            hard = self.hard_loss(labels, logits)
            soft = self.soft_loss(taught, ops.softmax(logits / self.TEMPERATURE))
            loss = 0.1 * hard + 0.9 * self.TEMPERATURE**2 * soft
        descend(self.optimizer, tape, loss, self.student.trainable_variables)
        for metric in self.metrics:
            metric.update_state(*((loss,) if metric.name == "loss" else (labels, logits)))
        return {**self.get_metrics_result(), "hard": hard, "soft": soft}


def classifier(inputs, logits):
    return compiled(keras.Model(inputs, logits), sgd(), crossentropy(), metrics=["accuracy"])


def resnet():
    def convolve(x, width, size=3, stride=1):
        x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    images = keras.Input(IMAGE)
    x = layers.ReLU()(convolve(layers.Rescaling(2.0, -1.0)(images), 8))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for width, stride in (8, 1), (16, 2):
        shortcut = x if stride == 1 else convolve(x, width, 1, stride)
        x = convolve(layers.ReLU()(convolve(x, width, 3, stride)), width)
        x = layers.ReLU()(layers.Add()([x, shortcut]))
    return classifier(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))


def transformer_block(x, causal=False, dropout=0.0):
    width, normal = x.shape[-1], layers.LayerNormalization(epsilon=1e-5)(x)
    attention = layers.MultiHeadAttention(2, width // 2, dropout=dropout)
    x = x + attention(normal, normal, use_causal_mask=causal)
    hidden = layers.Dense(2 * width, "gelu")(layers.LayerNormalization(epsilon=1e-5)(x))
    return x + layers.Dropout(dropout)(layers.Dense(width)(hidden))


class PatchTokens(layers.Layer):
    """Projects an image's patches, puts a class token before them, and adds their positions."""

    def __init__(self, size, width):
        super().__init__()
        self.size, self.count = size, (SIDE // size) ** 2
        self.project = layers.Dense(width)
        self.positions = layers.Embedding(self.count + 1, width)
        self.class_token = self.add_weight((1, 1, width), "random_normal", name="class_token")

    def build(self, shape):
        self.project.build((None, self.count, self.size**2 * shape[-1]))
        self.positions.build()

    def call(self, images):
        rows, patches = ops.shape(images)[0], ops.image.extract_patches(images, self.size)
        tokens = self.project(ops.reshape(patches, (rows, self.count, patches.shape[-1])))
        tokens = ops.concatenate([ops.tile(self.class_token, (rows, 1, 1)), tokens], axis=1)
        return tokens + self.positions(ops.expand_dims(ops.arange(self.count + 1), 0))


def vit():
    images = keras.Input(IMAGE)
    x = layers.LayerNormalization(epsilon=1e-5)(transformer_block(PatchTokens(4, 16)(images)))
    return classifier(images, layers.Dense(CLASSES)(x[:, 0]))


class TiedEmbedding(layers.Layer):
    """Embeds tokens and their positions; in `reverse`, scores each token by the same table."""

    def __init__(self, width):
        super().__init__()
        self.tokens = layers.Embedding(VOCABULARY, width, keras.initializers.RandomNormal(0, 0.3))
        self.positions = layers.Embedding(LENGTH, width)

    def build(self, shape):
        self.tokens.build()
        self.positions.build()

    def call(self, x, reverse=False):
        if reverse:
            return ops.matmul(x, ops.transpose(self.tokens.embeddings))
        return self.tokens(x) + self.positions(ops.arange(ops.shape(x)[-1]))


def gpt():
    tokens, embedding = keras.Input((LENGTH,), dtype="int32"), TiedEmbedding(16)
    x = transformer_block(layers.Dropout(0.1)(embedding(tokens)), causal=True, dropout=0.1)
    return classifier(tokens, embedding(layers.LayerNormalization(epsilon=1e-5)(x), reverse=True))


def unet():
    def convolve(x, width):
        return layers.Conv2D(width, 3, padding="same", activation="relu")(x)

    images = keras.Input(IMAGE)
    top = convolve(images, 8)
    middle = layers.SeparableConv2D(12, 3, padding="same")(layers.MaxPooling2D(2)(top))
    x = convolve(layers.MaxPooling2D(2)(middle), 16)
    x = convolve(layers.Concatenate()([layers.Conv2DTranspose(12, 3, 2, "same")(x), middle]), 12)
    x = convolve(layers.Concatenate()([layers.UpSampling2D(2)(x), top]), 8)
    model = keras.Model(images, layers.Conv2D(CLASSES, 1, activation="softmax")(x))
    return compiled(model, sgd(), "sparse_categorical_crossentropy", metrics=["accuracy"])


def bilstm():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 8, mask_zero=True)(tokens)
    x = layers.Bidirectional(layers.LSTM(8))(x)
    model = keras.Model(tokens, layers.Dense(1, "sigmoid")(x))
    return compiled(model, sgd(0.1), "binary_crossentropy", metrics=["accuracy"])


def deephit():
    return compiled(DeepHit(num_causes=2, num_bins=6), sgd(0.1), DeepHitLoss())


def _case(build, *data):
    return Case(build, data, {"batch_size": 16, "epochs": 2}, by_position=True)


GUIDES: dict[str, Case] = {
    "VAE": _case(lambda: compiled(VAE(), sgd()), IMAGES),
    "DCGAN": _case(lambda: compiled(DCGAN(), sgd(), sgd(0.02)), IMAGES),
    "WGAN-GP": _case(lambda: compiled(WGAN(), sgd(0.001), sgd(0.002)), IMAGES),
    "diffusion": _case(lambda: compiled(Diffusion(), sgd(3e-5), keras.losses.huber), IMAGES),
    "SimCLR": _case(lambda: compiled(SimCLR(), sgd(1e-4), sgd()), (IMAGES, OTHER_IMAGES), LABELS),
    "distiller": _case(
        lambda: compiled(Distiller(), sgd(), metrics=["sparse_categorical_accuracy"]),
        IMAGES,
        LABELS,
    ),
    "ResNet": _case(resnet, IMAGES, LABELS),
    "ViT": _case(vit, IMAGES, LABELS),
    "GPT": _case(gpt, TEXT[:, :-1], TEXT[:, 1:]),
    "U-Net": _case(unet, IMAGES, IMAGES.argmax(-1)),
    "BiLSTM": _case(bilstm, PADDED.astype("int32"), (LABELS[:, None] > 0).astype("float32")),
    "DeepHit": _case(deephit, COVARIATES, SURVIVAL),
}
for name, case in GUIDES.items():
    case.name = f"guide {name}"
