"""tflite-runtime 2.14, the package's last release, which many Linux boards still carry."""

from quantkit.targets.target import Target

TARGET = Target(name="tflite-runtime", runtime="tflite-runtime", release=(2, 14, 0))
