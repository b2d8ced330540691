# Every layer is split over the tp ranks.
