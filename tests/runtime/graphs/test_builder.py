import numpy as np
import onnx

from fvedge.runtime.graphs import GraphBuilder
from fvedge.runtime.inference import Session


def test_add_network_upgrades_opset_17():
    """Version 0.1.0 wrote opset 17, in which `axes` and the split count have other forms."""
    network = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        network (float[2, 4] x) => (float[2, 1] y) {
            left, right = Split <axis = 1> (x)
            y = ReduceMean <axes = [1]> (right)
        }
    """)
    graph = GraphBuilder("test")
    (means,) = graph.add_network("network/", network.SerializeToString(), [graph.add_input("x", np.float32, (2, 4))])
    graph.add_output("y", means + 1, np.float32, (2, 1))
    (output,) = Session(graph.serialize_model())(np.arange(8, dtype=np.float32).reshape(2, 4))
    assert output.tolist() == [[3.5], [7.5]]
