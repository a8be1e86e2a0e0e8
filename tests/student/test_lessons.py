import numpy as np

from rejelly_nb.student.lessons import Neighbourhoods

# Texts 0 to 2 are near each other, and so are 3 and 4. Text 5 is alone.
NEIGHBOURS = np.array([[0, 1], [1, 0], [2, 0], [3, 4], [4, 3], [5, 5]])


def test_lessons_are_spread_over_the_groups_of_like_texts_from_the_largest():
    lessons = Neighbourhoods(NEIGHBOURS, np.arange(6)).cover(np.arange(6), np.ones(6), 3, 0.9)
    assert lessons.tolist() == [0, 3, 5]


def test_a_text_that_many_rows_share_goes_first_and_its_repeats_last():
    neighbourhoods = Neighbourhoods(NEIGHBOURS, np.array([0, 3, 3, 3]))
    assert neighbourhoods.cover(np.arange(4), np.ones(4), 3, 0.1).tolist() == [1, 0, 2]
