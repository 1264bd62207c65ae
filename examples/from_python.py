"""The main job as function calls. Usage: python from_python.py STUDY.csv [EPOCHS]"""

import sys

import hsitool

cubes = [hsitool.denoise(hsitool.correct(source)) for source in hsitool.sources(sys.argv[1])]
model = hsitool.train(hsitool.patchify(cubes, size=7), epochs=int(sys.argv[2]) if sys.argv[2:] else None)
scores = hsitool.evaluate(hsitool.predict_test_part(model))

for subject in scores["subjects"]:
    print(f"{subject['subject']}: accuracy {subject['overall_accuracy']:.3f} on {subject['count']} pixels")
