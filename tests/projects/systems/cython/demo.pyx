cdef extern from "answer.h":
    int ANSWER


def answer():
    return ANSWER
